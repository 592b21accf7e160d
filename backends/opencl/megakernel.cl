// The macros and functions of a megakernel. It is one work-group, which the host reaches only while it is paused.

#define MEGAKERNEL __kernel __attribute__((reqd_work_group_size(THREADS, 1, 1))) void
#define WORKER(first) ((THREAD / WARP - first) % (THREADS / WARP))
#define SHOULD_PAUSE() true

// Every work-item runs every iteration. PoCL miscompiles a loop that some leave early, if another loop is inside it.
#define ONE_TILE(tiles) const i32 tile = worker;
#define EACH_TILE(T, tiles, step) for (T first = 0, tile = worker; first < tiles; first += step, tile += step) if (tile < tiles)

#if THREADS == 1
#define STAGE static __attribute__((noinline))
#define THREAD 0u
#define END_PHASE()
#else
#define STAGE INLINE
#define THREAD ((u32)get_local_id(0))
#define END_PHASE() barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)
#endif
#define LONE_STAGE STAGE

#define BEGIN(nbytes)                             \
  __local ulong2 memory[(nbytes + 15) / 16];      \
  SHARED char* const shared = (SHARED char*)memory; \
  const u32 block = 0

#define COPY(to, from, nbytes) for (int i = THREAD; i < (nbytes); i += THREADS) (to)[i] = (from)[i]
