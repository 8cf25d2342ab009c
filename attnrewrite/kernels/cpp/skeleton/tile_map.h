// Which keys each strip of queries needs. Bounds on the mask's terms decide most cells; the rest are read pair by pair.
#pragma once
#include "blocks.h"

typedef uint16_t Groups;  // a bit for each group of keys in a cell
constexpr Groups ALL = 0xffff;

// Consecutive cells that look alike to a block.
struct Span {
  int32_t begin, end;
  Groups live[STRIPS], full[STRIPS];

  Groups anywhere() const {
    Groups found = 0;
    for (Groups x : live) found |= x;
    return found;
  }
};

// Calls `use(first, count)` for each run of keys in the groups, in a cell that has `keys` of them.
template <class Use> INLINE void each_run(unsigned groups, int64_t keys, Use use) {
  while (groups) {
    int first = __builtin_ctz(groups), count = __builtin_ctz(~(groups >> first));
    if (first * GROUP < keys) use(int64_t{first} * GROUP, std::min<int64_t>(count * GROUP, keys - first * GROUP));
    groups &= ~0u << (first + count);
  }
}

class TileMap {
  typedef std::vector<int64_t> Extremes;  // the least and the greatest value of each term
  const Blocks& blocks;
  const Problem& p;
  const Formulas& formulas;
  bool by_batch;
  int64_t heads;
  std::vector<Extremes> columns;  // for each batch and head, those of all cells
  std::vector<std::vector<Span>> lines;

  Extremes unbounded(int64_t count) const {
    Extremes extremes(2 * formulas.terms * count);
    for (size_t n = 0; n < extremes.size(); n++) extremes[n] = n % 2 ? INT64_MIN : INT64_MAX;
    return extremes;
  }

  void bound_keys(int64_t pair) {
    int64_t b = pair / heads, keys = p.keys_of(b);
    columns[pair] = unbounded(ceil_div(keys, CELL));
    Place place = {as_int(pair % heads), Int{}, LANES, b, 0, 0, 0, p.env};
    for (int64_t j = 0; j < keys && formulas.terms; j += LANES) {
      for (int lane = 0; lane < LANES; lane++) place.i[lane] = std::min(j + lane, keys - 1);
      formulas.bound[1](place, columns[pair].data() + j / CELL * 2 * formulas.terms);
    }
  }

  void survey(Block& block, Span& span) const {
    int64_t first = int64_t{span.begin} * CELL;
    for (int strip = 0; strip < block.strips; strip++) {
      Int live = {}, partial = {};
      for (int x = 2 * strip; x < 2 * strip + block.width(strip); x++)
        formulas.survey(block.at(x, first, std::min<int64_t>(CELL, block.keys - first)), &live, &partial);
      span.live[strip] = union_of(live);
      span.full[strip] = span.live[strip] & ~union_of(partial);
    }
  }

  void list(int64_t number) {
    int64_t b = blocks.batch_of(number / heads), h = number % heads;
    Block block(blocks, b, h, number / heads - blocks.before[b]);
    Extremes rows = unbounded(1);
    for (int x = 0; x < block.vectors; x++) formulas.bound[0](block.places[x], rows.data());
    int64_t begin = std::max<int64_t>(0, block.places[0].i[0] + p.low);
    int64_t end = std::min(block.keys, block.places[block.vectors - 1].i[LANES - 1] + p.high + 1);
    std::vector<Span>& line = lines[number];
    for (int32_t cell = begin / CELL; int64_t{cell} * CELL < end; cell++) {
      Verdict verdict = formulas.judge(rows.data(), columns[b * heads + h].data() + int64_t{cell} * 2 * formulas.terms);
      Span span = {cell, cell + 1, {}, {}};
      if (verdict == PARTIAL) survey(block, span);
      for (int strip = 0; strip < block.strips && verdict == FULL; strip++) span.live[strip] = span.full[strip] = ALL;
      if (!span.anywhere()) continue;
      bool continues =
          !line.empty() && line.back().end == cell && std::equal(span.live, span.live + STRIPS, line.back().live);
      if (continues && std::equal(span.full, span.full + STRIPS, line.back().full)) line.back().end++;
      else line.push_back(span);
    }
  }

 public:
  explicit TileMap(const Blocks& blocks)
      : blocks(blocks),
        p(blocks.p),
        formulas(*p.formulas),
        by_batch(formulas.by_batch || p.query_offsets),
        heads(formulas.by_head ? p.heads : 1),
        columns((by_batch ? p.batch : 1) * heads),
        lines(blocks.before[by_batch ? p.batch : 1] * heads) {
    in_parallel(p, columns.size(), 1, [&] { return [&](int64_t pair) { bound_keys(pair); }; });
    in_parallel(p, lines.size(), 1, [&] { return [&](int64_t number) { list(number); }; });
  }

  const std::vector<Span>& line(const Block& block) const {
    return lines[((by_batch ? blocks.before[block.b] : 0) + block.number) * heads +
                 (formulas.by_head ? block.head : 0)];
  }
};

// For strips with a row that needs the skipped keys. It starts empty, and `live[strip] = ALL` adds one.
INLINE Span every_cell(const Block& block) { return {0, int32_t(ceil_div(block.keys, CELL)), {}, {}}; }
