// Arithmetic that every dialect shares. The dialect's own prelude comes first.

INLINE float from_bf16(bf16 x) { return bits_to_float((u32)x << 16); }

typedef u8 e4m3;
typedef u8 e5m2;

INLINE float from_e5m2(e5m2 x) { return from_fp16(x << 8); }
INLINE float from_e4m3(e4m3 x) { return 256 * from_fp16((x & 127) == 127 ? 0x7e00 : (x & 128) << 8 | (x & 127) << 7); }

// To nearest even, saturating. Adding a power of two that is large enough leaves the rounded digits in the lowest bits.
INLINE u8 to_float8(float x, int digits, int bias, float largest) {
  const float size = fmin(fabs(x), largest);
  const u32 own = float_to_bits(size) >> 23, least = 128 - bias, exponent = own < least ? least : own;
  const u32 power = (exponent + 23 - digits) << 23, rounded = float_to_bits(size + bits_to_float(power)) - power;
  return x != x ? 127 : (float_to_bits(x) >> 24 & 128) | (rounded + ((exponent - least) << digits));
}

#ifndef HAS_FLOAT8
INLINE e4m3 to_e4m3(float x) { return to_float8(x, 3, 7, 448.0f); }
INLINE e5m2 to_e5m2(float x) { return to_float8(x, 2, 15, 57344.0f); }
#endif

INLINE i32 rescale(i32 x, i32 multiplier, i32 shift, int double_rounding) {
  i64 nudge = double_rounding && shift > 31 ? (x < 0 ? -(1 << 30) : 1 << 30) : 0;
  return (i32)(((i64)x * multiplier + ((i64)1 << shift >> 1) + nudge) >> shift);
}

// Signed arithmetic goes through the unsigned type, so that it wraps. `div` is for sizes, which are never negative.
#define INTEGER_FUNCTIONS(T, U)                                                   \
  INLINE T add_##T(T a, T b) { return (T)((U)a + (U)b); }                         \
  INLINE T sub_##T(T a, T b) { return (T)((U)a - (U)b); }                         \
  INLINE T mul_##T(T a, T b) { return (T)((U)a * (U)b); }                         \
  INLINE T shl_##T(T a, T b) { return (T)((U)a << b); }                           \
  INLINE T mad_##T(T a, T b, T c) { return add_##T(mul_##T(a, b), c); }           \
  INLINE T neg_##T(T a) { return sub_##T(0, a); }                                 \
  INLINE T max_##T(T a, T b) { return a > b ? a : b; }                            \
  INLINE T min_##T(T a, T b) { return a < b ? a : b; }
#define SIGNED_FUNCTIONS(T, U)                                                    \
  INTEGER_FUNCTIONS(T, U)                                                         \
  INLINE T abs_##T(T a) { return a < 0 ? neg_##T(a) : a; }                        \
  INLINE T div_##T(T a, T b) { return b == 0 ? 0 : (U)a / (U)b; }                 \
  INLINE T floor_div_##T(T a, T b) {                                              \
    if (b == 0 || b == -1) return mul_##T(a, b);                                  \
    return a / b - (a % b != 0 && (a < 0) != (b < 0));                            \
  }
#define UNSIGNED_FUNCTIONS(T)                                                     \
  INTEGER_FUNCTIONS(T, T)                                                         \
  INLINE T abs_##T(T a) { return a; }                                             \
  INLINE T floor_div_##T(T a, T b) { return b == 0 ? 0 : a / b; }
#define REAL_FUNCTIONS(T)                                                         \
  INLINE T add_##T(T a, T b) { return a + b; }                                    \
  INLINE T mul_##T(T a, T b) { return a * b; }                                    \
  INLINE T div_##T(T a, T b) { return a / b; }                                    \
  INLINE T mad_##T(T a, T b, T c) { return fma(a, b, c); }
#define EXTREMES(T)                                                               \
  INLINE T max_##T(T a, T b) { return (a > b) | (a != a) ? a : b; }               \
  INLINE T min_##T(T a, T b) { return (a < b) | (a != a) ? a : b; }

// Neither CUDA nor OpenCL promises that exp2, log2, log10 or pow is exact where the result is a whole number.
#define LIBRARY_FUNCTIONS(T)                                                                          \
  INLINE T exp2_##T(T a) { return fabs(a) < 2048 && a == rint(a) ? ldexp((T)1, (int)a) : exp2(a); }   \
  INLINE T erf_##T(T a) { return erf(a); }                                                            \
  INLINE T erfc_##T(T a) { return erfc(a); }                                                          \
  INLINE T tanh_##T(T a) { return tanh(a); }

// The library sees only a significand near 1, so its error is lost in rounding the sum with the exponent's share.
#define LOGARITHMS(T)                                                                                 \
  INLINE T significand_##T(T a, int* exponent) {                                                      \
    const T fraction = frexp(a, exponent);                                                            \
    *exponent -= fraction < 0.70710678f;                                                              \
    return fraction < 0.70710678f ? 2 * fraction : fraction;                                          \
  }                                                                                                   \
  INLINE T log2_##T(T a) {                                                                            \
    int exponent;                                                                                     \
    const T small = log2(significand_##T(a, &exponent));                                              \
    return exponent + small;                                                                          \
  }                                                                                                   \
  INLINE T log10_##T(T a) {                                                                           \
    int exponent;                                                                                     \
    const T small = log10(significand_##T(a, &exponent));                                             \
    return fma((T)exponent, (T)0.30078125f, fma((T)exponent, (T)2.487456639811952e-4, small));        \
  }

// A power is representable only if its base is a power of two, or if square roots and then products reach it without
// any rounding. 3^34 has more digits than a double, which bounds both.
#define POWER(T)                                                                                      \
  INLINE T pow_##T(T a, T b) {                                                                        \
    const T rounded = pow(a, b);                                                                      \
    if (rounded != rounded || a == 0) return rounded;                                                 \
    int exponent;                                                                                     \
    T root = fabs(a), product = 1;                                                                    \
    if (significand_##T(root, &exponent) == 1) {                                                      \
      const T total = exponent * b;                                                                   \
      return fma((T)exponent, b, -total) == 0 ? copysign(exp2_##T(total), rounded) : rounded;         \
    }                                                                                                 \
    if (!(b > 0 && b < 34 && 32 * b == rint(32 * b))) return rounded;                                 \
    for (; b != rint(b); b *= 2) {                                                                    \
      const T next = sqrt(root);                                                                      \
      if (fma(next, next, -root) != 0) return rounded;                                                \
      root = next;                                                                                    \
    }                                                                                                 \
    for (; b > 0; --b) {                                                                              \
      const T next = product * root;                                                                  \
      if (fma(product, root, -next) != 0) return rounded;                                             \
      product = next;                                                                                 \
    }                                                                                                 \
    return copysign(product, rounded);                                                                \
  }

SIGNED_FUNCTIONS(i32, u32)
SIGNED_FUNCTIONS(i64, u64)
UNSIGNED_FUNCTIONS(u32)
UNSIGNED_FUNCTIONS(u64)
REAL_FUNCTIONS(float)
#ifndef HAS_FLOAT_EXTREMES
EXTREMES(float)
#endif
#ifndef HAS_FLOAT_FUNCTIONS
LIBRARY_FUNCTIONS(float)
INLINE float exp_float(float a) { return exp(a); }
#endif
LOGARITHMS(float)
#ifndef HAS_FLOAT_POWER
POWER(float)
#endif
#ifdef HAS_DOUBLE
REAL_FUNCTIONS(double)
EXTREMES(double)
LIBRARY_FUNCTIONS(double)
LOGARITHMS(double)
POWER(double)
// PoCL's exp overflows a little before a double does.
INLINE double exp_double(double a) { return exp(a > 709 ? a - 1 : a) * (a > 709 ? 2.718281828459045 : 1); }
#endif

// Reduces `count` neighbouring elements into `result`, in 32 accumulators that a CPU keeps in vector registers.
#define REDUCE_RUN(T, combine, result, run, count) {                              \
    T parts_[32];                                                                 \
    int done_ = 0;                                                                \
    UNROLL for (int e = 0; e < 32; ++e) parts_[e] = result;                    \
    for (; done_ + 32 <= (count); done_ += 32)                                    \
      UNROLL for (int e = 0; e < 32; ++e) parts_[e] = combine(parts_[e], (run)[done_ + e]); \
    UNROLL for (int e = 0; e < 8; ++e)                                         \
      parts_[e] = combine(combine(parts_[e], parts_[e + 8]), combine(parts_[e + 16], parts_[e + 24])); \
    for (; done_ < (count); ++done_) result = combine(result, (run)[done_]);      \
    for (int e = 0; e < 8; ++e) result = combine(result, parts_[e]);              \
  }

// A position in [0, limit). An index out of range gives -1, and the first one is left in `fault` for the host.
INLINE i64 checked_index(i64 index, i64 limit, GLOBAL i64* fault) {
  if (index >= -limit && index < limit) return index < 0 ? index + limit : index;
  if (CLAIM(fault)) {
    fault[1] = index;
    fault[2] = limit;
  }
  return -1;
}

// Leaves the number of a failed check in `fault`, unless another fault came first.
INLINE bool fail(GLOBAL i64* fault, int number) {
  if (CLAIM(fault)) {
    fault[0] = 2;
    fault[1] = number;
  }
  return true;
}
