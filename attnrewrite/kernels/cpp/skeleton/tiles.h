// What both passes do with one cell of keys.
#pragma once
#include "products.h"
#include "tile_map.h"

struct Tile {
  Buffer buffer{CELL * PITCH};
  Float* at(int64_t key, int x) { return buffer.vectors() + key * PITCH + x; }
};

// The keys or the values of a cell. They are copied, unless one strip alone would read the copy.
struct CellRows {
  const View& view;
  Rows copy;
  const float* data = nullptr;
  int64_t pitch = 0;
  bool pairs_keys;

  CellRows(const View& view, int64_t dim, bool pairs_keys = false)
      : view(view), copy(dim, CELL), pairs_keys(pairs_keys) {}

  // For a tensor whose keys may lie closer together than its features. The lanes past the last feature stay zero.
  template <class T> void read_across(const T* from, int64_t begin, int64_t count) {
    for (int64_t n = 0; n < copy.dim; n += LANES) {
      Int features;
      for (int lane = 0; lane < LANES; lane++) features[lane] = n + lane;
      Mask real = features < as_int(copy.dim);
      Float* to = copy.buffer.vectors() + (begin * pitch + n) / LANES;
      read_columns(from, as_long(features & real) * as_long(view.strides[3]), view.strides[2], count, to,
                   pitch / LANES);
      for (int64_t key = 0; key < count && n + LANES > copy.dim; key++, to += pitch / LANES)
        *to = where(real, *to, Float{});
    }
  }

  void read(const Block& block, int64_t first, int64_t keys, Groups wanted) {
    int64_t offset = view.offset(block.b, block.kv_head, block.p.first_key(block.b) + first);
    if (view.dtype == SINGLE && view.strides[3] == 1 && copy.dim % LANES == 0 && block.strips == 1) {
      data = view.floats() + offset, pitch = view.strides[2];
      return;
    }
    data = copy.buffer.floats(), pitch = copy.pitch;
    view.typed([&](auto from) {
      each_run(wanted, keys, [&](int64_t begin, int64_t count) {
        if (view.strides[3] != 1) read_across(from + offset + begin * view.strides[2], begin, count);
        else
          for (int64_t key = begin; key < begin + count; key++)
            read_row(from + offset + key * view.strides[2], view.strides[3], copy.dim,
                     copy.buffer.floats() + key * pitch);
        if (pairs_keys)
          pair_rows<false>(copy.buffer.vectors() + begin * pitch / LANES, pitch / LANES, count,
                           ceil_div(copy.dim, LANES));
      });
    });
  }
};

// Dropout as a hash of the position, so that every pass draws alike.
class Dropout {
  Bits offsets[VECTORS], masks[VECTORS];
  int32_t below;
  float scale;

  static uint64_t mix(uint64_t x) {
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
  }

 public:
  explicit Dropout(double rate) : below(std::min(rate * 0x1p31, 0x1p31 - 1)), scale(1 / (1 - rate)) {}

  void start(const Block& block) {
    for (int x = 0; x < block.vectors; x++)
      for (int lane = 0; lane < LANES; lane++) {
        uint64_t pair = block.b * block.p.heads + block.places[x].h[lane];
        uint64_t words = mix(mix(mix(block.p.seed) + pair) + block.places[x].i[lane]);
        offsets[x][lane] = words, masks[x][lane] = words >> 32;
      }
  }

  Float factors(int x, int64_t key) const {
    Bits bits = offsets[x] + (masks[x] ^ uint32_t(key)) * 0x61c88647;
    bits = (bits ^ bits >> 16) * 0x7feb352d;
    bits = (bits ^ bits >> 15) * 0x846ca68b;
    return where(Int((bits ^ bits >> 16) >> 1) < below, Float{}, splat(scale));
  }
};

// One strip against the keys of one cell.
struct Meeting {
  Block& block;
  Lookahead& ahead;
  int strip, width;
  int64_t first, keys;
  Groups live, full;

  template <class Use> void each_live_run(Use use) const { each_run(live, keys, use); }

  template <class Use> void each_live_key(Use use) const {
    each_run(live, keys, [&](int64_t begin, int64_t count) {
      for (int64_t key = begin; key < begin + count; key++) use(key);
    });
  }

  // Calls `use(place, key, full)` for runs that are full and for those that are not.
  template <class Use> void each_place(int x, Use use) const {
    for (bool is_full : {false, true})
      each_run(is_full ? full : live & ~full, keys,
               [&](int64_t key, int64_t count) { use(block.at(x, first + key, count), key, is_full); });
  }

  // tile[key][query] = rows[key] . columns[query], from the vector `x` of the tile on
  void score(const CellRows& rows, Columns& columns, Tile& tile, int x, bool paired = false) const {
    each_live_run([&](int64_t key, int64_t count) {
      multiply({rows.data + key * rows.pitch, rows.pitch, 1}, {columns.of(2 * strip), 2}, {tile.at(key, x), PITCH},
               count, columns.dim, width, nullptr, ahead, paired);
    });
  }

  // sums[query] = sums[query] * keep + the sum of tile[key][query] * rows[key]
  void weigh(const CellRows& rows, Tile& tile, int x, Columns& sums, const Float* keep) const {
    each_live_run([&](int64_t key, int64_t count) {
      int step = rows.pairs_keys ? 2 : 1;
      if (rows.pairs_keys) pair_rows<true>(tile.at(key, x), PITCH, count, width);
      multiply({rows.data + key * rows.pitch, 1, step * rows.pitch}, {tile.at(key, x), step * PITCH},
               {sums.of(2 * strip), 2}, sums.dim, ceil_div(count, step), width, keep, ahead, rows.pairs_keys);
      keep = ONES;
    });
  }
};

// Reads the keys and values of each cell of a span, and calls `meet` for its live strips and then `leave(cell, keys)`.
template <class Meet, class Leave> INLINE void each_cell(Block& block, const Span& span,
                                                         std::initializer_list<CellRows*> sources, Lookahead& ahead,
                                                         Meet meet, Leave leave) {
  Groups wanted = span.anywhere();
  for (int64_t cell = span.begin; cell < span.end && wanted; cell++) {
    int64_t first = cell * CELL, keys = std::min<int64_t>(CELL, block.keys - first);
    for (CellRows* rows : sources)
      if (rows) rows->read(block, first, keys, wanted);
    for (int strip = 0; strip < block.strips; strip++)
      if (span.live[strip])
        meet(Meeting{block, ahead, strip, block.width(strip), first, keys, span.live[strip], span.full[strip]});
    leave(cell, keys);
  }
}
