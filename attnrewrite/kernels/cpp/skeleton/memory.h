// Moves elements between tensors and vectors. A lane stands for a row, so most of it is transposing.
#pragma once
#include "maths.h"

struct Half {
  uint16_t bits;
};
struct BFloat {
  uint16_t bits;
};
struct Flag {
  uint8_t bits;
};

// An element's bits are the low ones of a lane. `decode` ignores the others.
INLINE int32_t bits_of(const float* x) { return load<int32_t>(x); }
template <class T> INLINE int32_t bits_of(const T* x) { return x->bits; }

INLINE Float decode(const float*, Int bits) { return Float(bits); }
INLINE Float decode(const BFloat*, Int bits) { return Float(bits << 16); }
INLINE Mask decode(const Flag*, Int bits) { return (bits & 0xff) != 0; }
INLINE Float decode(const Half*, Int bits) {
  Int size = bits & 0x7fff;
  Int wide = (size << 13) + where(size >= 0x7c00, as_int(int64_t{224} << 23), as_int(int64_t{112} << 23));
  return with_sign(where(size < 0x400, to_float(size) * 0x1p-24f, Float(wide)), Float(bits << 16));
}

template <class T> INLINE Float element(const T* x) { return decode(x, Int{} + bits_of(x)); }
INLINE bool element(const Flag* x) { return x->bits != 0; }

template <class T, class Offsets> INLINE auto gather(const T* base, Offsets offsets) {
  Int bits;
  UNROLLED for (int lane = 0; lane < LANES; lane++) bits[lane] = bits_of(base + offsets[lane]);
  return decode(base, bits);
}

template <class T, class Offsets> INLINE Long gather_integers(const T* base, Offsets offsets) {
  Long result = {};
  UNROLLED for (int lane = 0; lane < LANES; lane++) result.set(lane, base[offsets[lane]]);
  return result;
}

template <class T, class Offsets> INLINE void scatter_add(T* base, Offsets offsets, Float x, int lanes) {
  for (int lane = 0; lane < lanes; lane++) base[offsets[lane]] += x[lane];
}

// columns[n * pitch][lane] = base[rows[lane] + n * stride]
template <class T, class Vector>
static void read_columns(const T* base, Long rows, int64_t stride, int64_t count, Vector* columns, int64_t pitch = 1) {
  constexpr int PACKED = 4 / sizeof(T);
  int64_t n = 0;
  for (; stride == 1 && n + LANES * PACKED <= count; n += LANES * PACKED) {
    Int words[LANES];
    UNROLLED for (int lane = 0; lane < LANES; lane++) words[lane] = load<Int>(base + n + rows[lane]);
    transpose(words);
    UNROLLED for (int word = 0; word < LANES; word++)
      UNROLLED for (int part = 0; part < PACKED; part++)
        columns[(n + word * PACKED + part) * pitch] = decode(base, words[word] >> part * 8 * int(sizeof(T)));
  }
  for (; n < count; n++) columns[n * pitch] = gather(base + n * stride, rows);
}

// The reverse, for the first `lanes` rows. It adds or overwrites.
template <bool ADD, class T>
static void write_columns(T* base, Long rows, int64_t stride, int64_t count, const Float* columns, int64_t pitch, int lanes) {
  int64_t n = 0;
  if constexpr (sizeof(T) == sizeof(float)) {
    for (; stride == 1 && n + LANES <= count; n += LANES) {
      Int words[LANES];
      UNROLLED for (int word = 0; word < LANES; word++) words[word] = Int(columns[(n + word) * pitch]);
      transpose(words);
      UNROLLED for (int lane = 0; lane < LANES; lane++) {
        float* to = base + n + rows[lane];
        if (lane < lanes) store(to, ADD ? load<Float>(to) + Float(words[lane]) : Float(words[lane]));
      }
    }
  }
  for (int lane = 0; lane < lanes && n < count; lane++) {
    T* row = base + rows[lane];
    for (int64_t m = n; m < count; m++) row[m * stride] = (ADD ? row[m * stride] : 0) + columns[m * pitch][lane];
  }
}

// Widens one row to float32.
template <class T> INLINE void read_row(const T* from, int64_t stride, int64_t count, float* to) {
  typedef uint16_t Shorts __attribute__((vector_size(2 * LANES)));
  int64_t n = 0;
  for (; stride == 1 && n + LANES <= count; n += LANES) {
    if constexpr (sizeof(T) == sizeof(float)) store(to + n, load<Float>(from + n));
    else store(to + n, decode(from, __builtin_convertvector(load<Shorts>(from + n), Int)));
  }
  for (; n < count; n++) to[n] = element(from + n * stride)[0];
}
