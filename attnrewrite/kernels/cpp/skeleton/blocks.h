// Cuts the queries into blocks, and moves the rows of a block or a cell in and out.
#pragma once
#include "problem.h"

// Heads that share their keys and their mask are folded: a block then takes each query in all of them.
struct Blocks {
  const Problem& p;
  int64_t fold = 1, rows = BLOCK;
  std::vector<int64_t> before;  // how many blocks precede each batch, for one fold

  explicit Blocks(const Problem& p) : p(p), before(p.batch + 1) {
    bool enough = p.batch * p.kv_heads * ceil_div(p.queries * p.group(), STRIP) >= p.threads;
    if (enough && !p.formulas->by_head && !p.learns) fold = p.group();
    for (;; rows /= 2) {
      for (int64_t b = 0; b < p.batch; b++) before[b + 1] = before[b] + ceil_div(p.queries_of(b) * fold, rows);
      if (rows == STRIP || p.threads == 1 || total() >= 2 * p.threads) break;
    }
  }

  int64_t folds() const { return p.heads / fold; }
  int64_t total() const { return before.back() * folds(); }
  int64_t count(int64_t b) const { return before[b + 1] - before[b]; }
  int64_t batch_of(int64_t block) const {
    return std::upper_bound(before.begin(), before.end(), block) - before.begin() - 1;
  }
};

struct Block {
  const Problem& p;
  int64_t b, head, kv_head, number, keys;
  int rows, vectors, strips;
  Place places[VECTORS];

  Block(const Blocks& all, int64_t b, int64_t head, int64_t number, int64_t chunk = 0)
      : p(all.p), b(b), head(head), kv_head(head / p.group()), number(number), keys(p.keys_of(b)) {
    int64_t first = number * all.rows, i = first / all.fold, h = first % all.fold;
    rows = std::min(all.rows, p.queries_of(b) * all.fold - first);
    vectors = ceil_div(rows, LANES), strips = ceil_div(rows, STRIP);
    for (int x = 0; x < vectors; x++) {
      Place& place = places[x] = Place{Int{}, Int{}, std::min(LANES, rows - x * LANES), b, 0, 0, chunk, p.env};
      for (int lane = 0; lane < LANES; lane++) {
        place.h[lane] = head + h, place.i[lane] = i;
        if (x * LANES + lane + 1 < rows && ++h == all.fold) h = 0, i++;
      }
    }
  }

  int width(int strip) const { return std::min(2, vectors - 2 * strip); }

  const Place& at(int x, int64_t first, int64_t count) {
    places[x].first = first, places[x].count = count;
    return places[x];
  }

  Long offsets(const View& view, int x) const {
    Long heads = as_long(places[x].h) * as_long(view.strides[1]),
         queries = as_long(places[x].i) * as_long(view.strides[2]);
    return heads + queries + as_long(view.offset(b, 0, p.first_query(b)));
  }

  // One number of each row.
  Float get(const View& view, int x, int feature = 0) const {
    return gather(view.floats() + feature * view.strides[3], offsets(view, x));
  }

  void put(const View& view, int x, Float value, int feature = 0) const {
    Long rows = offsets(view, x);
    for (int lane = 0; lane < places[x].lanes; lane++)
      view.floats()[rows[lane] + feature * view.strides[3]] = value[lane];
  }
};

// The rows of a block, transposed: Float[strip][feature][2].
struct Columns {
  int64_t dim;
  Buffer buffer;

  explicit Columns(int64_t dim) : dim(dim), buffer(VECTORS * dim) {}
  Float* of(int x) { return buffer.vectors() + x / 2 * 2 * dim + x % 2; }
  void clear(int strip) { std::fill_n(of(2 * strip), 2 * dim, Float{}); }

  void read(const View& view, const Block& block) {
    view.typed([&](auto data) {
      for (int x = 0; x < block.vectors; x++)
        read_columns(data, block.offsets(view, x), view.strides[3], dim, of(x), 2);
    });
  }

  void write(const View& view, const Block& block) {
    for (int x = 0; x < block.vectors; x++)
      write_columns<false>(view.floats(), block.offsets(view, x), view.strides[3], dim, of(x), 2,
                           block.places[x].lanes);
  }

  Float dot(Columns& other, int x) {
    Float sum = {};
    for (int64_t n = 0; n < dim; n++) sum += of(x)[2 * n] * other.of(x)[2 * n];
    return sum;
  }

  Float square(int x, bool paired) {
    if (!paired) return dot(*this, x);
    Float sum = {};
    for (int64_t n = 0; n < dim; n++) {
      Float even = Float(Bits(of(x)[2 * n]) << 16), odd = Float(Bits(of(x)[2 * n]) & 0xffff0000);
      sum += even * even + odd * odd;
    }
    return sum;
  }
};

// Rows as they lie, in float32 and an odd number of cache lines apart.
struct Rows {
  int64_t dim, pitch;
  Buffer buffer;

  static int64_t pitch_of(int64_t dim) { return (ceil_div(dim, 16) | 1) * 16; }
  Rows(int64_t dim, int64_t rows) : dim(dim), pitch(pitch_of(dim)), buffer(rows * pitch / LANES) {}

  void read(const View& view, const Block& block) {
    view.typed([&](auto data) {
      for (int x = 0; x < block.vectors; x++) {
        Long rows = block.offsets(view, x);
        for (int lane = 0; lane < block.places[x].lanes; lane++)
          read_row(data + rows[lane], view.strides[3], dim, buffer.floats() + (x * LANES + lane) * pitch);
      }
    });
  }
};
