; y = 2.5 * x, for any length up to a million, a thousand elements at a time.
;   tandem asm examples/scale.s -o scale.tdm && tandem run scale.tdm --size n=5000
.chip tiny
.dim r4 "n" 0 1000000
.input "x" float32 [r4] at 0
.output "y" float32 [r4] at 4*r4
.workspace 8*r4

        alu.add            r5, 0x40200000, 0        ; 2.5
        loop               r6, r7, r4, 1000, done   ; r6 is the index, and r7 what this trip has left
again:  mad                r8, r6, 4, r3
        mad                r9, r4, 4, r8
        load               [b0], r8, 1, 1, r7
        vector.fmul        [b1], [b0], r5, 1, r7
        store              [b1], r9, 1, 1, r7
        next               r6, r7, r4, 1000, again
done:   halt
