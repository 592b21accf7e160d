// The asynchronous copies and the matrix loads that feed the tensor cores of sm_80 and later.

#if __CUDA_ARCH__ >= 800

INLINE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Where an element lies in a matrix of ROWS rows that is stored as columns of WIDTH elements. The 16-byte chunks of a
// row, of CHUNK elements, are XORed with the row so that eight rows fall in different banks. TMA does the same.
template <u32 ROWS, u32 WIDTH, u32 CHUNK>
INLINE u32 swizzled(u32 row, u32 column) {
  constexpr u32 CHUNKS = WIDTH / CHUNK;
  const u32 chunk = column % WIDTH / CHUNK ^ row / (8 / CHUNKS) % CHUNKS;
  return (column / WIDTH * ROWS + row) * WIDTH + chunk * CHUNK + column % CHUNK;
}

// Starts to copy `bytes` of 16. The rest become zeros.
template <bool THROUGH_L1>
INLINE void copy_async(u32 to, const void* from, int bytes) {
  if (THROUGH_L1) asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes));
  else asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes));
}

INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
INLINE void wait_all_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

template <int PENDING>
INLINE void wait_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Four matrices of 8 × 8 halves. Each lane gives the address of one row.
template <bool TRANSPOSED>
INLINE void load_matrices(u32 (&to)[4], u32 row) {
  if (TRANSPOSED) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(row));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(row));
  }
}

#define PACK(name, type)                                                           \
  INLINE u32 pack_##name(float low, float high) {                                  \
    u32 pair;                                                                      \
    asm("cvt.rn." type "x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));   \
    return pair;                                                                   \
  }
PACK(bf16, "bf16")
PACK(fp16, "f16")

INLINE void prefetch_l1(const void* address) { asm volatile("prefetch.global.L1 [%0];" ::"l"(address)); }
INLINE void prefetch_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// Few warps run an epilogue or a softmax, so its functions are short. They are within 3e-5.
#define APPROXIMATE_FUNCTIONS const auto exp_float = quick_exp, tanh_float = quick_tanh, erf_float = quick_erf
#define APPROXIMATE_DIVISION const auto div_float = quick_div

// The exact division has a branch, which keeps the compiler from overlapping one element's work with the next's.
INLINE float quick_div(float a, float b) {
  asm("div.full.f32 %0, %1, %2;" : "=f"(a) : "f"(a), "f"(b));
  return a;
}

INLINE float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x));
  return x;
}

INLINE float quick_exp(float x) { return power_of_two(x * 1.44269504f); }

INLINE float quick_tanh(float x) {
  float inverse;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(power_of_two(x * 2.88539008f) + 1));
  return fabs(x) < 0.0078125f ? x : 1 - 2 * inverse;
}

// log2(1 - erf |x|) is close to a polynomial.
INLINE float quick_erf(float x) {
  const float size = min_float(fabs(x), 4);
  const float high = -1.2014605e-3f + size * (-1.1935671e-3f + size * (3.431494e-4f + size * -3.1515225e-5f));
  const float tail = -1.6279099f + size * (-0.91839403f + size * (-0.14860836f + size * (0.02857869f + size * high)));
  return size < 0.0078125f ? x * 1.1283792f : copysignf(1 - power_of_two(tail * size), x);
}

#else
#define APPROXIMATE_FUNCTIONS
#define APPROXIMATE_DIVISION
#endif
