// Hopper's Tensor Memory Accelerator (TMA), the mbarriers that it signals, and the operands of wgmma.

#if __CUDA_ARCH__ == 900

struct alignas(64) TensorMap {
  char opaque[128];
};

template <int CLUSTER>
INLINE void sync_cluster() {
  if (CLUSTER == 1) return __syncthreads();
  asm volatile("barrier.cluster.arrive.release;\n barrier.cluster.wait.acquire;" ::: "memory");
}

INLINE void await_phase(u32 barrier, u32 phase) {
  asm volatile("{\n .reg .pred over;\n again: mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1;\n @!over bra again;\n}"
               ::"r"(barrier), "r"(phase) : "memory");
}

// A pipeline's ring of buffers. Each stage has two mbarriers: one says that it is full, and the other that the
// consumers of the whole cluster are done with it.
template <int STAGES, int CLUSTER>
struct StageRing {
  u32 barriers, stage = 0, phase = 0;

  // By every thread, before the cluster synchronises. `consumers` are the warpgroups of a block that read each stage.
  __device__ StageRing(u32 barriers, int arrivals, int consumers, u32 thread) : barriers(barriers) {
    if (thread < 2 * STAGES) {
      const u32 count = thread < STAGES ? arrivals : 4 * consumers * CLUSTER;
      asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barriers + 8 * thread), "r"(count) : "memory");
      asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
  }

  __device__ u32 full() const { return barriers + 8 * stage; }
  __device__ u32 empty(u32 which) const { return barriers + 8 * (STAGES + which); }

  __device__ void advance() {
    if (++stage == STAGES) stage = 0, phase ^= 1;
  }

  __device__ void skip(u32 steps) {
    phase ^= (stage + steps) / STAGES % 2;
    stage = (stage + steps) % STAGES;
  }

  // The producer's side.
  __device__ void acquire() const { await_phase(empty(stage), phase ^ 1); }

  __device__ void expect_bytes(u32 bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(full()), "r"(bytes) : "memory");
  }

  __device__ void arrive_after_copies() const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(full()) : "memory");
  }

  __device__ void arrive_after_stores() const {
    fence();
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(full()) : "memory");
  }

  // The consumers' side.
  __device__ void wait() const { await_phase(full(), phase); }
  __device__ void fence() const { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
  __device__ void release() const { arrive_everywhere(empty(stage)); }
  __device__ void release_previous() const { arrive_everywhere(empty(stage ? stage - 1 : STAGES - 1)); }

  // Each warp arrives once at each block of the cluster.
  INLINE void arrive_everywhere(u32 barrier) {
    const u32 lane = threadIdx.x % 32;
    if (lane >= CLUSTER) return;
    if (CLUSTER == 1) {
      asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
    } else {
      asm volatile("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(barrier) : "r"(lane));
      asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
    }
  }
};

INLINE void prefetch_tensor_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

// Where a block of an operand starts in its tensor.
struct Coordinates {
  int column, row, a, b, c;
};

#define COPY_BOX "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
#define BOX_OPERANDS "r"(to + box * 8192), "l"(&map), "r"(full), "r"(column), "r"(row), "r"(at.a), "r"(at.b), "r"(at.c)

// Copies DOWN × ACROSS boxes of 64 rows and WIDTH columns. SHARERS blocks each ask for some, and multicast them.
template <int DOWN, int ACROSS, int WIDTH, int SHARERS>
INLINE void tma_copy(u32 to, const TensorMap& map, u32 full, Coordinates at, u32 block) {
  UNROLL for (int box = 0; box < DOWN * ACROSS; ++box) {
    const int column = at.column + box / DOWN * WIDTH, row = at.row + box % DOWN * 64;
    if (SHARERS == 1) {
      asm volatile(COPY_BOX " [%0], [%1, {%3, %4, %5, %6, %7}], [%2];" ::BOX_OPERANDS : "memory");
    } else if (box % SHARERS == block % SHARERS) {
      asm volatile(COPY_BOX ".multicast::cluster [%0], [%1, {%3, %4, %5, %6, %7}], [%2], %8;"
                   ::BOX_OPERANDS, "h"((u16)((1 << SHARERS) - 1)) : "memory");
    }
  }
}

// Describes the swizzled operand that starts `offset` bytes into a buffer. LEADING is the leading dimension's bytes.
template <u32 LEADING>
INLINE u64 matrix_descriptor(u32 buffer, u32 offset) {
  return 1ull << 62 | 1024ull / 16 << 32 | (u32)((LEADING / 16 << 16) + buffer % (1 << 18) / 16 + offset / 16);
}

// A wgmma runs behind the compiler's back, so it is told that these registers change here.
INLINE void fence_registers(float& x) { asm volatile("" : "+f"(x)::"memory"); }
INLINE void fence_registers(i32& x) { asm volatile("" : "+r"(x)::"memory"); }
INLINE void fence_registers(u32& x) { asm volatile("" : "+r"(x)::"memory"); }

template <class T, int N>
INLINE void fence_registers(T (&array)[N]) {
  UNROLL for (int i = 0; i < N; ++i) fence_registers(array[i]);
}

INLINE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING>
INLINE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// A producer's thread keeps so many registers, and the consumers' threads share the rest.
template <int KEPT>
INLINE void become_producer() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(KEPT)); }
template <int KEPT>
INLINE void become_consumer() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"((504 - KEPT) / 2)); }

// In ping-pong, the two consumers take turns at the tensor cores.
INLINE void await_turn(u32 consumer) { asm volatile("bar.sync %0, 256;" ::"r"(1 + consumer) : "memory"); }
INLINE void pass_turn(u32 consumer) { asm volatile("bar.arrive %0, 256;" ::"r"(2 - consumer) : "memory"); }

#endif
