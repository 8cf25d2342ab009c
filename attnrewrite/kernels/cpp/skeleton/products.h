// The matrix product behind both passes. Its right side and its result are two vectors wide, or one.
#pragma once
#include "lookahead.h"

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

// In a paired product each element of both sides holds two bfloat16 numbers, so one instruction takes two steps.
constexpr bool CAN_PAIR = LANES == 16;

template <bool PAIRED> INLINE Float multiply_add(Int a, Int b, Float sum) {
  if constexpr (!PAIRED) return sum + Float(a) * Float(b);
#if LANES == 16
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#endif
  return sum;
}

// Pairs each even row with the next, in its place.
template <bool ROUND> INLINE void pair_rows(Float* row, int64_t pitch, int64_t rows, int64_t width) {
  auto bits = [](Float x) { return Bits(ROUND ? round_to_bfloat16(x) : x); };
  for (int64_t n = 0; n < rows; n += 2, row += 2 * pitch)
    for (int64_t x = 0; x < width; x++)
      row[x] = Float(bits(row[x]) >> 16 | (n + 1 < rows ? bits(row[pitch + x]) & 0xffff0000 : Bits{}));
}

template <int ROWS, int WIDTH, bool PAIRED>
INLINE void multiply_rows(Left& a, Right b, Result& c, int64_t depth, const Float* keep, Lookahead& ahead) {
  ahead.step();
  Float sums[ROWS][WIDTH] = {};
  const float* left = a.data;
  _Pragma("GCC unroll 4") for (int64_t n = 0; n < depth; n++, left += a.step, b.data += b.step) {
    UNROLLED for (int row = 0; row < ROWS; row++) {
      Int factor = PAIRED ? Int{} + load<int32_t>(left + row * a.row) : Int(splat(left[row * a.row]));
      UNROLLED for (int x = 0; x < WIDTH; x++)
        sums[row][x] = multiply_add<PAIRED>(factor, load<Int>(b.data + x * LANES), sums[row][x]);
    }
  }
  UNROLLED for (int row = 0; row < ROWS; row++, c.data += c.row, a.data += a.row)
    UNROLLED for (int x = 0; x < WIDTH; x++) c.data[x] = keep ? c.data[x] * keep[x] + sums[row][x] : sums[row][x];
}

// Twelve sums hide the latency of two multiply-add units, and leave AVX2 just enough registers.
template <int WIDTH, bool PAIRED>
__attribute__((noinline)) static void sweep_rows(Left a, Right b, Result c, int64_t rows, int64_t depth, const Float* keep, Lookahead& ahead) {
  if constexpr (WIDTH == 1) for (; rows >= 8; rows -= 8) multiply_rows<8, WIDTH, PAIRED>(a, b, c, depth, keep, ahead);
  else for (; rows >= 6 && rows != 8; rows -= 6) multiply_rows<6, WIDTH, PAIRED>(a, b, c, depth, keep, ahead);
  for (; rows >= 4; rows -= 4) multiply_rows<4, WIDTH, PAIRED>(a, b, c, depth, keep, ahead);
  if (rows & 2) multiply_rows<2, WIDTH, PAIRED>(a, b, c, depth, keep, ahead);
  if (rows & 1) multiply_rows<1, WIDTH, PAIRED>(a, b, c, depth, keep, ahead);
}

static const Float ONES[2] = {Float{} + 1.0f, Float{} + 1.0f};

// c = c * keep + a @ b, or just a @ b if `keep` is null.
INLINE void multiply(Left a, Right b, Result c, int64_t rows, int64_t depth, int width, const Float* keep, Lookahead& ahead, bool paired = false) {
  if (paired) (width == 2 ? sweep_rows<2, CAN_PAIR> : sweep_rows<1, CAN_PAIR>)(a, b, c, rows, depth, keep, ahead);
  else (width == 2 ? sweep_rows<2, false> : sweep_rows<1, false>)(a, b, c, rows, depth, keep, ahead);
}
