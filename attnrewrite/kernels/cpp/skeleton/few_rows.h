// The products for so few queries that most lanes would idle, as in decoding. Here a lane is a feature.
#pragma once
#include "tiles.h"

class FewRows {
  static constexpr int MOST = 4;
  Rows q, out;
  int rows = 0;

  // Lane n gets the sum of the lanes of x[n % COUNT].
  template <int COUNT, int SIZE = 1> INLINE Float add_lanes(Float* x) {
    constexpr int LEFT = (COUNT + 1) / 2;
    UNROLLED for (int n = 0; n < LEFT; n++) {
      Int a = Int(x[2 * n]), b = Int(x[(2 * n + 1) % COUNT]);
      x[n] = Float(weave<SIZE, false>(a, b)) + Float(weave<SIZE, true>(a, b));
    }
    if constexpr (2 * SIZE < LANES) return add_lanes<LEFT, 2 * SIZE>(x);
    return x[0];
  }

  // The values are asked for meanwhile, as `weigh` crosses their rows in an order that memory is slow at.
  template <int ROWS> void score_rows(const Meeting& m, const CellRows& k, const CellRows& v, Tile& tile) {
    const Float* queries = q.buffer.vectors();
    int64_t vectors = ceil_div(q.dim, LANES), pitch = q.pitch / LANES;
    m.each_live_key([&](int64_t key) {
      for (int64_t n = 0; n < out.dim; n += 16) __builtin_prefetch(v.data + key * v.pitch + n);
      Float sums[ROWS] = {};
      for (int64_t n = 0; n < vectors; n++) {
        Float features = load<Float>(k.data + key * k.pitch + n * LANES);
        UNROLLED for (int row = 0; row < ROWS; row++) sums[row] += features * queries[row * pitch + n];
      }
      *tile.at(key, 0) = add_lanes<ROWS>(sums);
    });
  }

 public:
  explicit FewRows(const Problem& p) : q(p.dim, MOST), out(p.value_dim, MOST) {}

  // Takes the block, or not. Both passes must round the scores alike, so how they cut blocks has no say.
  void start(const Block& block) {
    rows = block.p.queries_of(block.b) * block.p.group() <= MOST && !block.p.paired() ? block.rows : 0;
    if (rows) q.buffer.clear(), q.read(block.p.q, block);
  }

  bool active() const { return rows; }

  void clear() { out.buffer.clear(); }

  void score(const Meeting& m, const CellRows& k, const CellRows& v, Tile& tile) {
    rows == 1 ? score_rows<1>(m, k, v, tile) : rows == 2 ? score_rows<2>(m, k, v, tile) : score_rows<MOST>(m, k, v, tile);
  }

  void weigh(const Meeting& m, const CellRows& v, Tile& tile, Float keep) {
    int64_t vectors = ceil_div(out.dim, LANES), pitch = out.pitch / LANES;
    for (int row = 0; row < rows; row++)
      for (int64_t n = 0; n < vectors; n++) out.buffer.vectors()[row * pitch + n] *= keep[row];
    m.each_live_run([&](int64_t key, int64_t count) {
      for (int64_t n = 0; n < vectors; n += 2)
        multiply({reinterpret_cast<float*>(tile.at(key, 0)), 1, PITCH * LANES}, {v.data + key * v.pitch + n * LANES, v.pitch},
                 {out.buffer.vectors() + n, pitch}, rows, count, std::min<int64_t>(2, vectors - n), ONES, m.ahead);
    });
  }

  void hand_over(Columns& sums) {
    for (int row = 0; row < rows; row++)
      for (int64_t n = 0; n < out.dim; n++) sums.of(0)[2 * n][row] = out.buffer.floats()[row * out.pitch + n];
  }
};
