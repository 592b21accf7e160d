// The types, macros and functions that generated CUDA kernels use. It needs no header.

typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef unsigned short bf16;
typedef unsigned short fp16;

#define HAS_DOUBLE
#define INLINE static __device__ __forceinline__
#define GLOBAL
#define SHARED
#define RESTRICT __restrict__
#define BARRIER() __syncthreads()
#define UNROLL _Pragma("unroll")
#define UNROLL_SOME _Pragma("unroll 4")
#define UNROLL_NONE _Pragma("unroll 1")
#define VECTORIZE
#define ALIGNED
#define CLAIM(flag) (atomicCAS((int*)(flag), 0, 1) == 0)
#define atomic_add_i32 atomicAdd
#define atomic_max_i32 atomicMax
#define atomic_add_i64(address, x) atomicAdd((u64*)(address), (u64)(x))

#define bits_to_float __uint_as_float
#define float_to_bits __float_as_uint
#define bits_to_double __longlong_as_double
#define saturate_i32(x) ((x) != (x) ? 0 : (i32)(x))  // The hardware's conversions saturate.
#define saturate_i64(x) ((x) != (x) ? 0 : (i64)(x))
#define saturate_u32(x) ((x) != (x) ? 0 : (u32)(x))
#define saturate_u64(x) ((x) != (x) ? 0 : (u64)(x))

INLINE bf16 to_bf16(float x) {
#if __CUDA_ARCH__ >= 800
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %1;" : "=r"(pair) : "f"(x));
  return pair;
#else
  const u32 bits = __float_as_uint(x);
  return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
}

// The conversion instruction runs at an eighth of the rate of these two additions.
INLINE float from_small_integer(i32 x) { return bits_to_float(0x4b400000 + x) - 12582912.0f; }

INLINE float from_fp16(fp16 x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x));
  return wide;
}

INLINE fp16 to_fp16(float x) {
  fp16 narrow;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(narrow) : "f"(x));
  return narrow;
}

#if __CUDA_ARCH__ >= 890
#define HAS_FLOAT8
#define TO_FLOAT8(name)                                                        \
  INLINE u8 to_##name(float x) {                                               \
    u16 pair;                                                                  \
    asm("cvt.rn.satfinite." #name "x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(x)); \
    return pair;                                                               \
  }
TO_FLOAT8(e4m3)
TO_FLOAT8(e5m2)
#endif

#if __CUDA_ARCH__ >= 800
#define HAS_FLOAT_EXTREMES
#define EXTREME(name)                                                   \
  INLINE float name##_float(float a, float b) {                         \
    asm(#name ".NaN.f32 %0, %1, %2;" : "=f"(a) : "f"(a), "f"(b));       \
    return a;                                                           \
  }
EXTREME(max)
EXTREME(min)
#endif

// Programmatic dependent launch: a kernel may be started while the one before it ends, and waits for that here.
INLINE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;\n griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

template <int COUNT, int SLOTS>
struct Calls {
  char* buffers[COUNT][SLOTS];
};

// A vector as one value, so that it moves in accesses of up to 16 bytes.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vector {
  T elements[N];
};

// Narrow elements load as whole words. To take a word apart under a condition would wait for each load in turn.
template <int N, class T>
INLINE void load_whole(T* to, const T* from, bool wanted) {
  if constexpr (sizeof(T) < 4 && sizeof(T) * N >= 4) {
    constexpr int EACH = 4 / sizeof(T);
    u32 words[N / EACH];
    load_whole<N / EACH>(words, (const u32*)from, wanted);
    UNROLL for (int e = 0; e < N; ++e) to[e] = words[e / EACH] >> e % EACH * 8 * sizeof(T);
  } else {
    Vector<T, N> vector = {};
    if (wanted) vector = *(const Vector<T, N>*)from;
    UNROLL for (int e = 0; e < N; ++e) to[e] = vector.elements[e];
  }
}

// IS_ALIGNED says that the compiler has proved the address aligned. Otherwise it is tested.
template <int N, bool IS_ALIGNED, class T>
INLINE bool moves_whole(const T* address, int count) {
  return count >= N && (IS_ALIGNED || (u64)address % alignof(Vector<T, N>) == 0);
}

template <int N, bool IS_ALIGNED, class T>
INLINE void load_vector(T* to, const T* from, int count) {
  if (IS_ALIGNED) {  // Buffers end on a boundary too, so an access that starts inside one lies inside it.
    constexpr int PART = alignof(Vector<T, N>) / sizeof(T);
    UNROLL for (int first = 0; first < N; first += PART) load_whole<PART>(to + first, from + first, first < count);
  } else if (moves_whole<N, false>(from, count)) {
    load_whole<N>(to, from, true);
  } else {
    UNROLL for (int e = 0; e < N; ++e) to[e] = e < count ? from[e] : 0;
  }
}

template <int N, bool IS_ALIGNED, class T>
INLINE void store_vector(T* to, const T* from, int count) {
  if (moves_whole<N, IS_ALIGNED>(to, count)) {
    Vector<T, N> vector;
    UNROLL for (int e = 0; e < N; ++e) vector.elements[e] = from[e];
    *(Vector<T, N>*)to = vector;
  } else {
    UNROLL for (int e = 0; e < N; ++e) if (e < count) to[e] = from[e];
  }
}

// Moves the first `count` of a vector's N elements. The rest load as zero if `count` is 0, and otherwise as anything.
#define LOAD(N, aligned, to, from, count) load_vector<N, aligned>(to, from, count)
#define STORE(N, aligned, to, from, count) store_vector<N, aligned>(to, from, count)

// Transposes a 2 × 2 matrix whose rows lie in two lanes that are `gap` apart.
template <class T>
INLINE void transpose_pair(T& first, T& second, T low, T high, int gap, int thread) {
  const T other = __shfl_xor_sync(~0u, thread & gap ? low : high, gap);
  first = thread & gap ? other : low;
  second = thread & gap ? high : other;
}
