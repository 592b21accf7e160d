// The types, macros and functions that generated kernels use, in OpenCL C 1.2.

typedef char i8;
typedef short i16;
typedef int i32;
typedef long i64;
typedef uchar u8;
typedef ushort u16;
typedef uint u32;
typedef ulong u64;
typedef ushort bf16;
typedef ushort fp16;

#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#define HAS_DOUBLE
#endif

#define INLINE static inline __attribute__((always_inline))
#define GLOBAL __global
#define SHARED __local
#define RESTRICT restrict
#define BARRIER() barrier(CLK_LOCAL_MEM_FENCE)
#define UNROLL _Pragma("unroll")
#define UNROLL_SOME
#define UNROLL_NONE
#define VECTORIZE _Pragma("clang loop vectorize(enable)")
#define ALIGNED __attribute__((aligned(64)))
#define CLAIM(flag) (atomic_cmpxchg((volatile __global int*)(flag), 0, 1) == 0)
#define atomic_add_i32 atomic_add
#define atomic_max_i32 atomic_max

// OpenCL 1.2 promises only 32-bit atomics. Each addition to the low word passes on its own carry.
INLINE void atomic_add_i64(GLOBAL i64* address, i64 x) {
  const u32 low = x, before = atomic_add((GLOBAL u32*)address, low);
  atomic_add((GLOBAL u32*)address + 1, (u32)(x >> 32) + (before + low < low));
}

#define bits_to_float as_float
#define float_to_bits as_uint
#define bits_to_double as_double
#define saturate_i32(x) ((x) != (x) ? 0 : convert_int_sat(x))
#define saturate_i64(x) ((x) != (x) ? 0 : convert_long_sat(x))
#define saturate_u32(x) ((x) != (x) ? 0 : convert_uint_sat(x))
#define saturate_u64(x) ((x) != (x) ? 0 : convert_ulong_sat(x))

INLINE bf16 to_bf16(float x) {
  const u32 bits = as_uint(x);
  return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

INLINE float from_small_integer(i32 x) { return x; }

INLINE float from_fp16(fp16 x) { return vload_half(0, (const __private half*)&x); }

INLINE fp16 to_fp16(float x) {
  fp16 bits;
  vstore_half_rte(x, 0, (__private half*)&bits);
  return bits;
}

// Moves the first `count` of a vector's N elements. The rest load as zero if `count` is 0, and otherwise as anything.
#define LOAD(N, aligned, to, from, count) \
  UNROLL for (int e_ = 0; e_ < N; ++e_) (to)[e_] = e_ < (count) ? (from)[e_] : 0
#define STORE(N, aligned, to, from, count) \
  UNROLL for (int e_ = 0; e_ < N; ++e_) if (e_ < (count)) (to)[e_] = (from)[e_]
