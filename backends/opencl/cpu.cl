// For CPUs. A driver's own elementary functions are calls, and a loop with a call in it is not vectorised.

#define HAS_FLOAT_FUNCTIONS

// Adding this to a number below 2^22 rounds it to a whole one, which is then the low bits of the sum.
#define ROUNDER 12582912.0f

// e^r 2^n, for |r| up to ln 2 / 2 and shifted = n + ROUNDER. 2^n is applied in two halves, to reach both ends.
INLINE float scaled_exp(float r, float shifted) {
  const float tail = 0.49999994f + r * (0.16666521f + r * (0.04166839f + r * (0.008368743f + r * 0.0013814564f)));
  const int whole = as_int(shifted) - as_int(ROUNDER), part = whole >> 1;
  return (1.0f + (r + r * r * tail)) * as_float((uint)(part + 127) << 23) * as_float((uint)(whole - part + 127) << 23);
}

INLINE float exp_float(float x) {
  const float clamped = x < -104.0f ? -104.0f : x > 89.0f ? 89.0f : x;
  const float shifted = clamped * 1.44269502f + ROUNDER, n = shifted - ROUNDER;
  return scaled_exp(clamped - n * 0.693145752f - n * 1.42860677e-6f, shifted);
}

INLINE float exp2_float(float x) {
  const float clamped = x < -151.0f ? -151.0f : x > 129.0f ? 129.0f : x, shifted = clamped + ROUNDER;
  return scaled_exp((clamped - (shifted - ROUNDER)) * 0.69314718f, shifted);
}

INLINE float with_sign_of(float magnitude, float x) { return as_float(as_uint(magnitude) | (as_uint(x) & 0x80000000u)); }
INLINE float magnitude_of(float x) { return as_float(as_uint(x) & 0x7fffffffu); }

// Near zero, a series. Elsewhere 1 - erf is the exponential of a polynomial.
INLINE float erf_float(float x) {
  const float a = magnitude_of(x) > 4.0f ? 4.0f : magnitude_of(x), s = x * x;
  const float near = x * (1.1283792f + s * (-0.37612608f + s * (0.11281291f + s * -0.026222607f)));
  const float high = -0.0012014605f + a * (-0.0011935671f + a * (0.0003431494f + a * -3.1515225e-05f));
  const float low = -1.6279099f + a * (-0.91839403f + a * (-0.14860836f + a * (0.02857869f + a * high)));
  return a < 0.25f ? near : with_sign_of(1.0f - exp_float(0.69314718f * a * low), x);
}

// For a = |x|, (1 + 2a) exp(a^2) erfc a is close to a polynomial in a / (a + 2).
INLINE float erfc_float(float x) {
  const float a = magnitude_of(x) > 10.1f ? 10.1f : magnitude_of(x), u = a / (a + 2.0f), s = a * a;
  const float high = -0.44472796f + u * (-0.08467998f + u * (-0.42018107f + u * (0.6091291f + u * -0.20534727f)));
  const float low = 1.0f + u * (1.7432424f + u * (-3.2837906f + u * (1.6706367f + u * (0.5440074f + u * high))));
  const float tail = (low - low * fma(a, a, -s)) / (1.0f + 2.0f * a) * exp_float(-s);
  return x < 0.0f ? 2.0f - tail : tail;
}

INLINE float tanh_float(float x) {
  const float a = magnitude_of(x), s = x * x, e = exp_float(-2.0f * a);
  const float near = a + a * s * (-0.33333242f + s * (0.1332426f + s * -0.051432814f));
  return with_sign_of(a < 0.25f ? near : (1.0f - e) / (1.0f + e), x);
}

#ifdef HAS_DOUBLE
#define HAS_FLOAT_POWER

// log2 of a float that is positive and finite, to 42 bits, by the series of atanh.
INLINE double wide_log2(float x) {
  const int exponent = (int)((as_long((double)x) - as_long(M_SQRT1_2)) >> 32) >> 20;
  const double m = as_double(as_long((double)x) - ((ulong)exponent << 52)), s = (m - 1) / (m + 1);
  double series = 0;
  UNROLL for (int i = 15; i > 0; i -= 2) series = series * (s * s) + 2 * M_LOG2E / i;
  return exponent + s * series;
}

// 2^x to 36 bits, or something that is as far beyond the range of float.
INLINE double wide_exp2(double x) {
  const double clamped = x < -200 ? -200 : x > 200 ? 200 : x, shifted = clamped + 0x1.8p52;
  const double r = (clamped - (shifted - 0x1.8p52)) * M_LN2;
  double series = 1;
  UNROLL for (int i = 9; i > 0; --i) series = 1 + series * (r * (1.0 / i));
  return series * as_double((as_ulong(shifted) + 1023) << 52);
}

// In double, the error is so far below a float's rounding that a representable power comes out exact.
INLINE float pow_float(float x, float y) {
  const float size = magnitude_of(x), count = magnitude_of(y) < 0x1p24f ? magnitude_of(y) : 0x1p24f;
  const double finite = wide_log2(size), logarithm = size == 0 ? -INFINITY : size < INFINITY ? finite : size;
  const float result = (x == 1) | (y == 0) | ((size == 1) & (y == y)) ? 1.0f : (float)wide_exp2(y * logarithm);
  const bool has_no_root = (x < 0) & (x > -INFINITY) & (count != (int)count);
  const uint sign = count == (int)count ? as_uint(x) & (uint)(int)count << 31 : 0;
  return has_no_root ? NAN : as_float(as_uint(result) | sign);
}
#endif
