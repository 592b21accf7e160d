// The macros and functions of a megakernel. `state` holds the fault record, then where the kernel stopped, then the words below.

#define VERDICT 5
#define ARRIVALS 6
#define LAUNCHED 7
#define CLOCKS 8

// Other blocks change what a stage reads, so no load may go through the read-only cache.
#undef RESTRICT
#define RESTRICT

#define MEGAKERNEL extern "C" __global__ void __launch_bounds__(THREADS, 1)
#define STAGE static __device__ __noinline__
#define LONE_STAGE INLINE
#define ONE_TILE(tiles) __builtin_assume(worker < tiles); const i32 tile = worker;
#define EACH_TILE(T, tiles, step) UNROLL_NONE for (T tile = worker; __builtin_assume(tile >= 0), tile < tiles; tile += step)
#define THREAD threadIdx.x
#define WORKER(first) ((warp - first) % (THREADS / WARP))
#define END_PHASE() __syncthreads()

// The shuffle tells the compiler that a warp has one number, so branches on it do not diverge.
#define BEGIN(nbytes)                                                                \
  extern __shared__ __align__(128) char shared[];                                    \
  const u32 block = BLOCKS > 1 ? blockIdx.x : 0;                                     \
  const u32 warp = __shfl_sync(~0u, THREAD / WARP, 0);                               \
  if (WATCHDOG && block == 0 && THREAD == 0) state[LAUNCHED] = nanoseconds();        \
  Barrier barrier(state)

// A barrier of the whole scope, in two halves. What a block wrote before it arrived, all can read once they have waited.
#define ARRIVE() barrier.arrive()
#define AWAIT() barrier.await()

struct Barrier {
#if defined(SCOPE_GRID)
  u64* const arrivals;
  u64 goal;

  // The count goes on from launch to launch. Other blocks may have arrived already, but not all.
  __device__ Barrier(i64* state) : arrivals((u64*)state + ARRIVALS), goal(*(volatile u64*)arrivals / BLOCKS * BLOCKS) {}

  __device__ void arrive() {
    __syncthreads();
    if (THREAD == 0) asm volatile("red.release.gpu.global.add.u64 [%0], 1;" ::"l"(arrivals) : "memory");
    goal += BLOCKS;
  }

  __device__ void await() {
    for (u64 seen = 0; THREAD == 0 && seen < goal;)
      asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(seen) : "l"(arrivals) : "memory");
    __syncthreads();
  }
#elif defined(SCOPE_CLUSTER)
  __device__ Barrier(i64*) {}

  __device__ void arrive() {
    __syncthreads();
    asm volatile("barrier.cluster.arrive.release.aligned;" ::: "memory");
  }

  __device__ void await() { asm volatile("barrier.cluster.wait.acquire.aligned;" ::: "memory"); }
#else
  __device__ Barrier(i64*) {}
  __device__ void arrive() {}
  __device__ void await() { __syncthreads(); }
#endif
};

// Broadcasts the verdict of the first thread of block 0 to every thread of the scope.
#define AS_BLOCK_ZERO(says) agree(barrier, state, block == 0 && THREAD == 0 && (says))

INLINE bool agree(Barrier& barrier, volatile i64* state, bool says) {
  if (BLOCKS == 1) return __syncthreads_or(says);
  if (blockIdx.x == 0 && THREAD == 0) state[VERDICT] = says;
  ARRIVE(), AWAIT();
  const bool verdict = state[VERDICT];
  ARRIVE(), AWAIT();
  return verdict;
}

INLINE u64 nanoseconds() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// The host stops a kernel by writing a fault. A watchdog allows about 2 s, and the display is frozen meanwhile.
#define TIME_SLICE_NS 50000000
#define SHOULD_PAUSE() AS_BLOCK_ZERO(must_pause(state))

INLINE bool must_pause(volatile i64* state) {
  return state[0] || (WATCHDOG && nanoseconds() - state[LAUNCHED] >= TIME_SLICE_NS);
}

// The whole block copies. Every buffer starts and ends on a boundary of 16 bytes.
STAGE void move(char* to, const char* from, i64 nbytes) {
  UNROLL_SOME for (int i = THREAD; i < (int)((nbytes + 15) >> 4); i += THREADS) ((uint4*)to)[i] = ((const uint4*)from)[i];
}
#define COPY move

// L2 prefetch: each block asks for its part.
#define PREFETCH(address, nbytes) prefetch_part(address, nbytes, block)

INLINE void prefetch_part(const char* address, u32 nbytes, u32 block) {
  const u32 part = nbytes / BLOCKS / 16 * 16;
#if __CUDA_ARCH__ >= 900
  if (THREAD == WARP && part) asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address + block * part), "r"(part));
#else
  for (u32 i = THREAD * 32; i < part; i += THREADS * 32) asm volatile("prefetch.global.L2 [%0];" ::"l"(address + block * part + i));
#endif
}

struct Ring {
  u64 moved, allowed, asked, patience;
  char spare[96];
};

// Waits for the next slot of a ring buffer. It gives null after a fault, or if the host takes too long.
STAGE char* await_slot(char* address, int slots, i64 slot_bytes, volatile i64* state) {
  volatile Ring* ring = (Ring*)address;
  const u64 moved = ring->moved;
  bool ready = false;
  if (THREAD == 0) {
    for (const u64 start = nanoseconds();; ring->asked = moved + 1) {
      const u64 allowed = ring->allowed, patience = ring->patience;
      if (must_pause(state) || nanoseconds() - start >= patience) break;
      if ((ready = allowed > moved)) break;
    }
    __threadfence_system();
  }
  return __syncthreads_or(ready) ? address + sizeof(Ring) + moved % slots * slot_bytes : 0;
}

STAGE void pass_slot(char* address, char* slot, int transfer) {
  __syncthreads();
  if (THREAD == 0) {
    *(int*)slot = transfer;
    __threadfence_system();
    ((volatile Ring*)address)->moved += 1;
  }
}

// A timer is the runs of its statement, their bytes and their operations, and then the cycles of each warp.
#define CLOCKED(timer, first, nbytes, operations, ...)                                 \
  {                                                                                    \
    u64* const counts = (u64*)state + CLOCKS + timer * (3 + BLOCKS * THREADS / WARP);  \
    const u64 moved = nbytes, done = operations;                                       \
    const i64 begun = clock64();                                                       \
    __VA_ARGS__;                                                                       \
    const u64 cycles = clock64() - begun;                                              \
    if (THREAD % WARP == 0) atomicAdd(counts + 3 + block * (THREADS / WARP) + warp, cycles); \
    if (block == first && THREAD % WARP == 0) tally(counts, moved, done);              \
  }

INLINE void tally(u64* counts, u64 nbytes, u64 operations) {
  atomicAdd(counts, 1), atomicAdd(counts + 1, nbytes), atomicAdd(counts + 2, operations);
}
