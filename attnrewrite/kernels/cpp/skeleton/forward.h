// The forward pass: an online softmax over the live keys of each block.
#pragma once
#include "few_rows.h"

class Forward {
  const Problem& p;
  const Formulas& formulas;
  const Blocks& blocks;
  const TileMap& map;
  Columns q{p.scored_dim()}, out{p.value_dim};
  CellRows k{p.scored_k(), p.scored_dim()}, v{p.v, p.value_dim, p.paired()};
  FewRows few{p};
  Tile weights, gates;
  Dropout dropout{p.dropout};
  Lookahead ahead;
  Float peaks[VECTORS], totals[VECTORS];

  // A sink, or the keys that a sequence lacks, are there from the start. No jagged spec has a sink.
  void start(const Block& block, int strip) {
    out.clear(strip);
    if (few.active()) few.clear();
    int64_t missing = p.counts_padding ? p.keys - block.keys : 0;
    for (int x = 2 * strip; x < 2 * strip + block.width(strip); x++) {
      peaks[x] = p.sink.data ? block.get(p.sink, x) : splat(missing ? p.padding : -INF);
      totals[x] = splat(p.sink.data ? 1 : missing);
    }
  }

  // Turns logits into weights, and gives the factor for what earlier cells left.
  Float softmax(const Meeting& m, int x) {
    Float* column = weights.at(0, x % 2);
    Float peak = peaks[x], total = {};
    m.each_live_key([&](int64_t key) { peak = maximum(column[key * PITCH], peak); });
    Float shift = where(peak == -INF, Float{}, peak), decay = small_exp(peaks[x] - shift);
    m.each_live_key([&](int64_t key) { total += column[key * PITCH] = small_exp(column[key * PITCH] - shift); });
    peaks[x] = peak, totals[x] = totals[x] * decay + total;
    return decay;
  }

  void meet(const Meeting& m) {
    few.active() ? few.score(m, k, v, weights) : m.score(k, q, weights, 0, p.paired());
    Float decays[2] = {ONES[0], ONES[1]};
    for (int side = 0; side < m.width; side++) {
      int x = 2 * m.strip + side;
      m.each_place(x, [&](const Place& place, int64_t key, bool full) {
        formulas.logits[full](place, weights.at(key, side), weights.at(key, side));
        if (formulas.gates) formulas.gates(place, gates.at(key, 0));
      });
      if (formulas.softmax) decays[side] = softmax(m, x);
      if (formulas.gates) m.each_live_key([&](int64_t key) { *weights.at(key, side) *= *gates.at(key, 0); });
      if (p.dropout) m.each_live_key([&](int64_t key) { *weights.at(key, side) *= dropout.factors(x, m.first + key); });
    }
    few.active() ? few.weigh(m, v, weights, decays[0]) : m.weigh(v, weights, 0, out, decays);
  }

  void visit(Block& block, const Span& span) {
    each_cell(block, span, {&k, &v}, ahead, [&](const Meeting& m) { meet(m); }, [](int64_t, int64_t) {});
  }

  // Keys with a finite fill were skipped. A strip starts over with them unless they underflow in all of its rows.
  void revisit(Block& block) {
    Span again = every_cell(block);
    float key_norm = p.key_norm.data ? p.key_norm.floats()[p.key_norm.offset(block.b, block.kv_head, 0)] : 0;
    for (int x = 0; x < block.vectors; x++) {
      Float bound =
          p.key_norm.data ? sqrt(q.square(x, p.paired())) * key_norm * 1.01f : Float{};  // the margin covers rounding
      formulas.ceiling(&bound);
      Mask needed = ~(peaks[x] > bound + float(p.underflow));
      block.put(p.stats, x, where(needed, ONES[0], Float{}), REVISITED);
      if (union_of(needed)) again.live[x / 2] = ALL;
    }
    for (int strip = 0; strip < block.strips; strip++)
      if (again.live[strip]) start(block, strip);
    visit(block, again);
  }

  void normalise(const Block& block, int x) {
    Mask empty = peaks[x] == -INF, broken = totals[x] != totals[x];
    empty = formulas.zero_nan_rows ? empty | broken : empty & ~broken;
    block.put(p.stats, x, where(empty, Float{}, peaks[x]), PEAK);
    block.put(p.stats, x, where(empty, Float{}, totals[x]), TOTAL);
    Float inverse = 1.0f / totals[x], *column = out.of(x);
    for (int64_t n = 0; n < out.dim; n++) column[2 * n] = where(empty, Float{}, column[2 * n] * inverse);
  }

 public:
  Forward(const Blocks& blocks, const TileMap& map) : p(blocks.p), formulas(*p.formulas), blocks(blocks), map(map) {}

  // Blocks come head by head, so that the keys stay in cache, and from the last one, which tends to be the longest.
  void operator()(int64_t task) {
    int64_t b = blocks.batch_of(task / blocks.folds()), count = blocks.count(b);
    task -= blocks.before[b] * blocks.folds();
    Block block(blocks, b, task / count * blocks.fold, count - 1 - task % count);
    if (task % count == 0) ahead.aim(p, b, block.head + 1);
    q.read(p.scored_q(), block);
    few.start(block);
    if (p.dropout) dropout.start(block);
    for (int strip = 0; strip < block.strips; strip++) start(block, strip);
    for (const Span& span : map.line(block)) visit(block, span);
    if (formulas.revisits) revisit(block);
    if (few.active()) few.hand_over(out);
    for (int x = 0; x < block.vectors && formulas.softmax; x++) normalise(block, x);
    out.write(p.out, block);
  }
};
