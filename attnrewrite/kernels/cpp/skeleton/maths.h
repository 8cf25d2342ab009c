// The functions that formulas may use. Each is good to a few units in the last place, and passes NaN on.
#pragma once
#include "vectors.h"

constexpr int32_t SIGN = INT32_MIN;

INLINE Float absolute(Float x) { return Float(Int(x) & ~SIGN); }
INLINE Float with_sign(Float size, Float of) { return Float(Int(size) | (Int(of) & SIGN)); }
INLINE Float nan_maximum(Float a, Float b) { return where(a != a, a, maximum(a, b)); }
INLINE Float nan_minimum(Float a, Float b) { return where(a != a, a, minimum(a, b)); }

// A product that is never fused with a sum, so that a formula rounds as in eager, and alike in full and partial tiles.
INLINE Float rounded_product(Float a, Float b) {
  Float product = a * b;
#if defined(__x86_64__)
  asm("" : "+v"(product));
#elif defined(__aarch64__)
  asm("" : "+w"(product));
#else
  asm("" : "+m"(product));
#endif
  return product;
}

// For x up to 88. Below -87.7 it is exactly zero.
INLINE Float small_exp(Float x) {
  constexpr float ROUNDER = 0x1.8p23f + 127;  // leaves the biased exponent in the lowest bits
  x = maximum(splat(-88), x);
  Float shifted = x * 1.44269504f + ROUNDER;
  Float r = x - (shifted - ROUNDER) * 0.693147181f;
  Float series =
      ((((r * 0.00829031764f + 0.0418979875f) * r + 0.166676365f) * r + 0.499991491f) * r + 0.999999707f) * r;
  return (series + 1.0f) * Float(Bits(shifted) << 23);
}

INLINE Float exp(Float x) {
  Float root = small_exp(minimum(splat(88), x * 0.5f));
  return root * root;
}

INLINE Float sigmoid(Float x) { return 1.0f / (1.0f + small_exp(minimum(splat(88), -x))); }

INLINE Float tanh(Float x) {
  Float size = absolute(x), square = x * x, tail = small_exp(size * -2.0f);
  Float series = (((square * 0.0164374327f - 0.0526717382f) * square + 0.133207239f) * square - 0.333329466f) * square;
  return where(size < 0.55f, series * x + x, with_sign((1.0f - tail) / (1.0f + tail), x));
}

INLINE Float to_float(int64_t x) { return splat(float(x)); }
INLINE Float to_float(Int x) { return __builtin_convertvector(x, Float); }
INLINE Float to_float(Long x) {
  Float result;
  UNROLLED for (int lane = 0; lane < LANES; lane++) result[lane] = float(x[lane]);
  return result;
}

INLINE Long to_int(Float x) {
  Long result = {};
  UNROLLED for (int lane = 0; lane < LANES; lane++) result.set(lane, int64_t(x[lane]));
  return result;
}

INLINE Float log(Float x) {
  Mask tiny = x < 0x1p-100f;
  Int bits = Int(where(tiny, x * 0x1p50f, x));
  Int exponent = (bits - 0x3f3504f3) >> 23;  // leaves a mantissa between the roots of 1/2 and 2
  Float mantissa = Float(bits - (exponent << 23)), s = (mantissa - 1.0f) / (mantissa + 1.0f), t = s * s;
  Float series = ((((t * (2.0f / 9) + 2.0f / 7) * t + 0.4f) * t + 2.0f / 3) * t + 2.0f) * s;
  Float special = where(x == 0.0f, splat(-INF), where(x < 0.0f, splat(__builtin_nanf("")), x));
  return where((x > 0.0f) & (x < INF), to_float(exponent - (tiny & 50)) * 0.693147181f + series, special);
}

INLINE Float sqrt(Float x) {
  for (int lane = 0; lane < LANES; lane++) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
}

INLINE Float round_to_bfloat16(Float x) {
  Bits bits = Bits(x);
  return where(x != x, x, Float((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000));
}

// Adding a number that is 2^13 times as large rounds away all but 10 bits of the mantissa.
INLINE Float round_to_float16(Float x) {
  Float size = absolute(x);
  Float large = minimum(maximum(Float(Int(x) & 0x7f800000), splat(0x1p-14f)), splat(0x1p16f)) * 0x1p13f;
  Float rounded = (size + large) - large;
  return with_sign(where(rounded > 65504.0f, splat(INF), rounded), x);
}

INLINE int64_t like(int64_t, int64_t x) { return x; }
INLINE Int like(Int, int64_t x) { return as_int(x); }
INLINE Long like(Long, int64_t x) { return as_long(x); }

// Divisors are positive.
template <class T> INLINE T floor_div(T a, T b) {
  b = maximum(b, like(b, 1));
  T quotient = a / b;
  return where(a < quotient * b, quotient - like(b, 1), quotient);
}

template <class T> INLINE T floor_mod(T a, T b) { return a - floor_div(a, b) * b; }
