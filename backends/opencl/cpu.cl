// For CPUs. A driver's own exp, erf and tanh are calls, and a loop with a call in it is not vectorised.

#define HAS_FLOAT_FUNCTIONS
#define ALIGNED __attribute__((aligned(64)))

// x = n ln 2 + r, and e^r is a polynomial. 2^n is applied in two halves, so that results near both ends are right.
INLINE float exp_float(float x) {
  const float clamped = x < -104.0f ? -104.0f : x > 89.0f ? 89.0f : x;
  const float shifted = clamped * 1.44269502f + 12582912.0f, n = shifted - 12582912.0f;
  const float r = clamped - n * 0.693145752f - n * 1.42860677e-6f;
  const float tail = 0.49999994f + r * (0.16666521f + r * (0.04166839f + r * (0.008368743f + r * 0.0013814564f)));
  const int whole = as_int(shifted) - as_int(12582912.0f), part = whole >> 1;
  return (1.0f + (r + r * r * tail)) * as_float((uint)(part + 127) << 23) * as_float((uint)(whole - part + 127) << 23);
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

INLINE float tanh_float(float x) {
  const float a = magnitude_of(x), s = x * x, e = exp_float(-2.0f * a);
  const float near = x + x * s * (-0.33333242f + s * (0.1332426f + s * -0.051432814f));
  return a < 0.25f ? near : with_sign_of((1.0f - e) / (1.0f + e), x);
}
