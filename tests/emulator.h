// Runs CUDA source on one CPU thread, in an order that shows a missing barrier: each warp, and each block, runs as far as
// it can before another starts, and the order changes at each turn.

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <ucontext.h>

#include <tuple>
#include <utility>

typedef unsigned long long Count;

struct Warp {
  Count arrivals, values[2][32];
};

struct Block {
  Count arrivals, yes[2];
  Warp warps[32];
  char* shared;
};

struct Fiber {
  struct { unsigned x, y; } thread, block_index;
  Block* block;
  const Count* counter;  // It can run once this reaches the goal.
  Count goal, block_turns, warp_turns, cluster_turns;
  ucontext_t context;
};

static Fiber* self;
static ucontext_t scheduler;
static Count cluster_arrivals, block_size, grid_size, NEVER;

static void wait_for(const Count* counter, Count goal) {
  self->counter = counter, self->goal = goal;
  if (*counter < goal) swapcontext(&self->context, &scheduler);
}

static bool __syncthreads_or(bool says) {
  const Count turn = ++self->block_turns;
  if (says) self->block->yes[turn % 2] = turn;
  ++self->block->arrivals;
  wait_for(&self->block->arrivals, turn * block_size);
  return self->block->yes[turn % 2] == turn;
}

template <class T>
static T __shfl_sync(unsigned, T value, int lane) {
  Warp& warp = self->block->warps[self->thread.x / 32];
  const Count turn = ++self->warp_turns;
  memcpy(&warp.values[turn % 2][self->thread.x % 32], &value, sizeof value);
  ++warp.arrivals;
  wait_for(&warp.arrivals, turn * 32);
  memcpy(&value, &warp.values[turn % 2][lane], sizeof value);
  return value;
}

static Count clock64() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000000ull + now.tv_nsec;
}

template <class To, class From>
static To bits_of(From value) {
  return __builtin_bit_cast(To, value);
}

static int atomicCAS(int* word, int expected, int value) { return __sync_val_compare_and_swap(word, expected, value); }

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

#define __CUDA_ARCH__ 750
#define __device__
#define __global__
#define __grid_constant__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __builtin_assume(fact) ((fact) ? (void)0 : abort())
#define __syncthreads() __syncthreads_or(false)
#define __shfl_xor_sync(mask, value, gap) __shfl_sync(mask, value, self->thread.x % 32 ^ (gap))
#define __shfl_up_sync(mask, value, gap) __shfl_sync(mask, value, (self->thread.x - (gap)) % 32)
#define __threadfence_system __sync_synchronize
#define __uint_as_float(x) bits_of<float>((unsigned)(x))
#define __float_as_uint(x) bits_of<unsigned>((float)(x))
#define __longlong_as_double(x) bits_of<double>((Count)(x))
#define atomicAdd(word, value) (*(word) += (value))
#define rsqrt(x) (1 / sqrt(x))
#define threadIdx (self->thread)
#define blockIdx (self->block_index)

template <class T>
static T next_argument(const long long*& words) {
  return *(const T*)std::exchange(words, words + (sizeof(T) + 7) / 8);
}

template <class... Arguments>
static void spread(void (*kernel)(Arguments...), const long long* words) {
  std::apply(kernel, std::tuple<Arguments...>{next_argument<Arguments>(words)...});
}

// False if threads wait for each other for ever, or if one writes past the end of its block's shared memory.
template <class... Arguments>
static bool launch(void (*kernel)(Arguments...), const long long* words, int blocks, int threads, int shared_bytes,
                   int which_call, int first_block = 0) {
  constexpr int AT_ONCE = 256;
  for (; blocks > AT_ONCE; blocks -= AT_ONCE, first_block += AT_ONCE)
    if (!launch(kernel, words, AT_ONCE, threads, shared_bytes, which_call, first_block)) return false;
  constexpr size_t STACK = 128 << 10, GUARD = 256;
  static struct { decltype(kernel) function; const long long* words; } call;
  static unsigned seed;
  call = {kernel, words}, cluster_arrivals = 0, block_size = threads, grid_size = blocks * threads;
  const size_t pitch = (shared_bytes + 2 * GUARD - 1) / GUARD * GUARD;
  char *stacks = (char*)malloc(grid_size * STACK), *memory = (char*)aligned_alloc(GUARD, blocks * pitch);
  Block* all = (Block*)calloc(blocks, sizeof(Block));
  Fiber* fibers = (Fiber*)calloc(grid_size, sizeof(Fiber));
  memset(memory, 0xff, blocks * pitch);
  for (unsigned i = 0; i < grid_size; ++i) {
    Fiber& fiber = fibers[i] = {{i % threads}, {first_block + i / threads, which_call}, all + i / threads, &NEVER};
    fiber.block->shared = memory + i / threads * pitch;
    getcontext(&fiber.context);
    fiber.context.uc_stack = {.ss_sp = stacks + i * STACK, .ss_size = STACK};
    makecontext(&fiber.context, [] {
      spread(call.function, call.words);
      wait_for(&NEVER, 1);
    }, 0);
  }

  const auto exhaust = [](int count, auto step) {
    for (bool any = false;; any = true) {
      const int first = rand_r(&seed) % count, backward = rand_r(&seed) % 2;
      bool moved = false;
      for (int i = 0; i < count; ++i) moved |= step((first + (backward ? count - i : i)) % count);
      if (!moved) return any;
    }
  };
  exhaust(blocks, [&](int block) {
    return exhaust((threads + 31) / 32, [&](int warp) {
      return exhaust(threads < 32 ? threads : 32, [&](int lane) {
        self = fibers + block * threads + warp * 32 + lane;
        return *self->counter >= self->goal && !swapcontext(&scheduler, &self->context);
      });
    });
  });

  bool good = true;
  for (unsigned i = 0; i < grid_size; ++i) good &= fibers[i].counter == &NEVER;
  for (size_t i = 0; i < blocks * pitch; ++i) good &= i % pitch < (size_t)shared_bytes || memory[i] == (char)0xff;
  free(stacks), free(memory), free(all), free(fibers);
  return good;
}
