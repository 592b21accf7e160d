"""The persistent megakernel: a whole program, with its loops and branches, as one GPU kernel.

`basic_blocks` turns the program into a control flow graph of stages. `placement` assigns each stage a work partition
(`partition`) over the thread blocks, `order` puts barriers between dependent stages, and `memory` keeps buffers in
shared memory where it can. The `scheduler` does all this for each synchronisation scope, and keeps the fastest by
`costs`. `prefetch` adds L2 prefetches, and `renderer` writes the kernel.
"""
