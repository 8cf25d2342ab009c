// Vectors of LANES numbers, in the vector extension of GCC and Clang. The build sets LANES.
#pragma once
#include <stdint.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

typedef float Float __attribute__((vector_size(4 * LANES)));
typedef int32_t Int __attribute__((vector_size(4 * LANES)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));
typedef int64_t Longs __attribute__((vector_size(4 * LANES)));
typedef Int Mask;  // a lane is all ones, or zero

constexpr float INF = __builtin_inff();

INLINE Float splat(float x) { return x - Float{}; }
INLINE Mask as_mask(bool x) { return Mask{} - x; }
INLINE Mask as_mask(Mask x) { return x; }

template <class Vector> INLINE Vector load(const void* from) {
  Vector x;
  __builtin_memcpy(&x, from, sizeof x);
  return x;
}

INLINE void store(float* to, Float x) { __builtin_memcpy(to, &x, sizeof x); }

template <class T> INLINE T where(bool condition, T a, T b) { return condition ? a : b; }
template <class T> INLINE T where(Mask condition, T a, T b) { return condition ? a : b; }
template <class T> INLINE T minimum(T a, T b) { return where(a < b, a, b); }
template <class T> INLINE T maximum(T a, T b) { return where(b < a, a, b); }  // `b`, if either is NaN
template <class T> INLINE T absolute(T x) { return maximum(x, T{} - x); }

INLINE int32_t union_of(Int x) {
  int32_t all = 0;
  for (int lane = 0; lane < LANES; lane++) all |= x[lane];
  return all;
}

// Shuffles

template <int... N> struct Lanes {};
template <int COUNT, int... N> struct Count : Count<COUNT - 1, COUNT - 1, N...> {};
template <int... N> struct Count<0, N...> {
  typedef Lanes<N...> lanes;
};

// Of blocks of SIZE lanes, the even ones or the odd ones, from `a` and `b` in turns.
template <int SIZE, bool ODD, int... N> INLINE Int weave(Int a, Int b, Lanes<N...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, ((N & SIZE ? LANES + N - SIZE : N) + ODD * SIZE)...);
#else
  return __builtin_shuffle(a, b, Int{((N & SIZE ? LANES + N - SIZE : N) + ODD * SIZE)...});
#endif
}

template <int SIZE, bool ODD> INLINE Int weave(Int a, Int b) { return weave<SIZE, ODD>(a, b, Count<LANES>::lanes{}); }

template <int SIZE = LANES / 2> INLINE void transpose(Int* rows) {
  UNROLLED for (int n = 0; n < LANES; n++) {
    if (n & SIZE) continue;
    Int a = rows[n], b = rows[n + SIZE];
    rows[n] = weave<SIZE, false>(a, b);
    rows[n + SIZE] = weave<SIZE, true>(a, b);
  }
  if constexpr (SIZE > 1) transpose<SIZE / 2>(rows);
}

// 64-bit integers take two registers. A single vector of twice the size would be compared lane by lane.

struct Long {
  Longs even, odd;
  int64_t operator[](int lane) const { return lane & 1 ? odd[lane / 2] : even[lane / 2]; }
  // With `?:` on the vectors, GCC can write to a copy.
  void set(int lane, int64_t x) {
    if (lane & 1) odd[lane / 2] = x;
    else even[lane / 2] = x;
  }
};

INLINE Int as_int(int64_t x) { return Int{} + int32_t(x); }
INLINE Int as_int(Int x) { return x; }
INLINE Int as_int(Long x) { return weave<1, false>(Int(x.even), Int(x.odd)); }
INLINE Long as_long(int64_t x) { return {Longs{} + x, Longs{} + x}; }
INLINE Long as_long(Int x) { return {Longs(weave<1, false>(x, x >> 31)), Longs(weave<1, true>(x, x >> 31))}; }
INLINE Long as_long(Long x) { return x; }

#define ARITHMETIC(OP) INLINE Long operator OP(Long a, Long b) { return {a.even OP b.even, a.odd OP b.odd}; }
#define COMPARISON(OP) \
  INLINE Mask operator OP(Long a, Long b) { return as_int(Long{Longs(a.even OP b.even), Longs(a.odd OP b.odd)}); }
ARITHMETIC(+) ARITHMETIC(-) ARITHMETIC(*) ARITHMETIC(/) COMPARISON(<) COMPARISON(<=) COMPARISON(==)

INLINE Long where(Mask condition, Long a, Long b) {
  Long wide = as_long(condition);
  return {wide.even ? a.even : b.even, wide.odd ? a.odd : b.odd};
}
