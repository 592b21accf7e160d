// The kernels through which a CUDA graph follows a program's branches, loops and checks. After a fault nothing more is
// taken, so that a loop ends.

extern "C" __device__ void cudaGraphSetConditional(unsigned long long handle, unsigned int value);

extern "C" __global__ void choose(unsigned long long handle, const int* condition, const long long* fault) {
  cudaGraphSetConditional(handle, fault[0] ? ~0u : *condition);
}

extern "C" __global__ void go_on(unsigned long long handle, const int* condition, const long long* fault) {
  cudaGraphSetConditional(handle, !fault[0] && *condition > 0);
}

extern "C" __global__ void check(unsigned long long number, const int* condition, long long* fault) {
  if (*condition && !fault[0]) {
    fault[0] = 2;
    fault[1] = number;
  }
}

extern "C" __global__ void hold(unsigned long long cycles, const int*, const long long*) {
  for (const long long start = clock64(); clock64() - start < cycles;) continue;
}
