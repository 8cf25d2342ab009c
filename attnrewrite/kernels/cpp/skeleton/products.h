// The matrix product behind both passes. Its right side and its result are two vectors wide, or one.
#pragma once
#include "vectors.h"

struct Left {
  const float* data;
  int64_t row, step;
};
struct Right {
  const float* data;
  int64_t step;
  Right(const float* data, int64_t step) : data(data), step(step) {}
  Right(const Float* data, int64_t step) : Right(reinterpret_cast<const float*>(data), step * LANES) {}
};
struct Result {
  Float* data;
  int64_t row;
};

template <int ROWS, int WIDTH>
INLINE void multiply_rows(Left& a, Right b, Result& c, int64_t depth, const Float* keep) {
  Float sums[ROWS][WIDTH] = {};
  const float* left = a.data;
  _Pragma("GCC unroll 4") for (int64_t n = 0; n < depth; n++, left += a.step, b.data += b.step) {
    UNROLLED for (int row = 0; row < ROWS; row++) {
      Float factor = splat(left[row * a.row]);
      UNROLLED for (int x = 0; x < WIDTH; x++) sums[row][x] += factor * load<Float>(b.data + x * LANES);
    }
  }
  UNROLLED for (int row = 0; row < ROWS; row++, c.data += c.row, a.data += a.row)
    UNROLLED for (int x = 0; x < WIDTH; x++) c.data[x] = keep ? c.data[x] * keep[x] + sums[row][x] : sums[row][x];
}

// Twelve sums hide the latency of two multiply-add units, and leave AVX2 just enough registers.
template <int WIDTH>
__attribute__((noinline)) static void multiply(Left a, Right b, Result c, int64_t rows, int64_t depth, const Float* keep) {
  if constexpr (WIDTH == 1) for (; rows >= 8; rows -= 8) multiply_rows<8, WIDTH>(a, b, c, depth, keep);
  else for (; rows >= 6 && rows != 8; rows -= 6) multiply_rows<6, WIDTH>(a, b, c, depth, keep);
  for (; rows >= 4; rows -= 4) multiply_rows<4, WIDTH>(a, b, c, depth, keep);
  if (rows & 2) multiply_rows<2, WIDTH>(a, b, c, depth, keep);
  if (rows & 1) multiply_rows<1, WIDTH>(a, b, c, depth, keep);
}

static const Float ONES[2] = {Float{} + 1.0f, Float{} + 1.0f};

// c = c * keep + a @ b, or just a @ b if `keep` is null.
INLINE void multiply(Left a, Right b, Result c, int64_t rows, int64_t depth, int width, const Float* keep) {
  width == 2 ? multiply<2>(a, b, c, rows, depth, keep) : multiply<1>(a, b, c, rows, depth, keep);
}
