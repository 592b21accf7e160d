// OpenCL tells no rates, so these two measure them.

__kernel void copy(__global float16* restrict to, __global const float16* restrict from) {
  to[get_global_id(0)] = from[get_global_id(0)];
}

// CHAINS of sums, none of which waits for another. A VECTOR is as wide as the device's own.
__kernel void multiply(__global VECTOR* to, __global const float* from) {
  const float factor = from[0], term = from[1];
  VECTOR sums[CHAINS];
#pragma unroll
  for (int i = 0; i < CHAINS; ++i) sums[i] = to[get_global_id(0)] + (float)i;
  for (int turn = 0; turn < TURNS; ++turn) {
#pragma unroll
    for (int i = 0; i < CHAINS; ++i) sums[i] = sums[i] * factor + term;
  }
#pragma unroll
  for (int i = 1; i < CHAINS; ++i) sums[0] += sums[i];
  to[get_global_id(0)] = sums[0];
}
