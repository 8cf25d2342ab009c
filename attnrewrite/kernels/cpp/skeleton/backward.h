// The backward pass: one sweep over the live keys of each block, which computes the weights anew.
// It takes the same products for the scores as the forward pass: `exp` would blow up any difference in large ones.
#pragma once
#include "few_rows.h"
#include "key_sums.h"

// A job is a part of the blocks of one key head, or of several if they add to the same learned gradients.
struct Jobs {
  struct Job {
    int64_t b, batches, kv_head, kv_heads, part, parts;
  };
  std::vector<Job> list;
  int64_t length = INT32_MAX, chunks;  // blocks in a part

  explicit Jobs(const Blocks& blocks) {
    const Problem& p = blocks.p;
    int64_t batches = p.splits_batch ? 1 : p.batch, kv_heads = p.splits_heads ? 1 : p.kv_heads;
    if (p.splits_queries && p.threads > 1)
      length = std::max<int64_t>(1, ceil_div(blocks.before.back() * p.kv_heads, batches * kv_heads * 4 * p.threads));
    for (int64_t b = 0; b < p.batch; b += batches) {
      int64_t parts = 1;
      for (int64_t n = b; n < b + batches; n++) parts = std::max(parts, ceil_div(blocks.count(n), length));
      for (int64_t h = 0; h < p.kv_heads; h += kv_heads)
        for (int64_t part = 0; part < parts; part++) list.push_back({b, batches, h, kv_heads, part, parts});
    }
    if (p.key_offsets && !p.chunks)
      std::stable_sort(list.begin(), list.end(),
                       [&](const Job& x, const Job& y) { return p.keys_of(x.b) > p.keys_of(y.b); });
    chunks = p.chunks ? std::min<int64_t>(p.chunks, list.size()) : list.size();
  }
};

class Backward {
  const Problem& p;
  const Formulas& formulas;
  const Blocks& blocks;
  const TileMap& map;
  const Jobs& jobs;
  KeySums& key_sums;
  Columns q{p.scored_dim()}, grad{p.value_dim}, out{p.value_dim}, dq{p.dim};
  Rows q_rows{p.dim, BLOCK}, grad_rows{p.value_dim, BLOCK};
  CellRows k{p.k, p.dim}, v{p.v, p.value_dim}, k_pairs{p.k_pairs, p.scored_dim()};
  FewRows few{p};
  Tile scores, weights, grads, gates;  // only `weights` and `grads` hold all strips at once
  Dropout dropout{p.dropout};
  Lookahead ahead;
  Float peaks[VECTORS], inverses[VECTORS], deltas[VECTORS];
  CellSums sums, spare;

  void read_statistics(const Block& block) {
    out.read(p.out, block);
    for (int x = 0; x < block.vectors; x++) {
      Float total = block.get(p.stats, x, TOTAL);
      peaks[x] = block.get(p.stats, x, PEAK);
      inverses[x] = where(total == 0.0f, Float{}, 1.0f / total);
      deltas[x] = grad.dot(out, x) - (p.lse_grad.data ? block.get(p.lse_grad, x) : Float{});
      if (p.dsink.data) block.put(p.dsink, x, -deltas[x] * weight(block.get(p.sink, x), peaks[x], inverses[x]));
    }
  }

  INLINE Float weight(Float logit, Float peak, Float inverse) {
    return where(inverse == 0.0f, Float{}, small_exp(logit - peak) * inverse);
  }

  // From logits and the gradients of the final weights, to the final weights and the gradients of logits and gates.
  template <bool PLAIN> void differentiate(const Meeting& m, int x) {
    Float *weight_at = weights.at(0, x), *grad_at = grads.at(0, x), *gate_at = gates.at(0, 0);
    Float peak = peaks[x], inverse = inverses[x], delta = deltas[x];
    bool softmax = PLAIN || formulas.softmax, gated = !PLAIN && formulas.gates, drops = !PLAIN && p.dropout;
    m.each_live_key([&](int64_t key) {
      int64_t n = key * PITCH;
      Float plain = softmax ? weight(weight_at[n], peak, inverse) : weight_at[n], used = plain, grad = grad_at[n];
      if (drops) {
        Float factor = dropout.factors(x, m.first + key);
        used *= factor, grad *= factor;
      }
      if (gated) {
        Float gate = gate_at[n];
        gate_at[n] = plain * grad;
        used *= gate, grad *= gate;
      }
      weight_at[n] = used, grad_at[n] = softmax ? plain * (grad - delta) : grad;
    });
  }

  void meet(const Meeting& m) {
    few.active() ? few.score(m, k, v, scores) : m.score(p.paired() ? k_pairs : k, q, scores, 0, p.paired());
    m.score(v, grad, grads, 2 * m.strip);
    for (int side = 0; side < m.width; side++) {
      int x = 2 * m.strip + side;
      m.each_place(x, [&](const Place& place, int64_t key, bool full) {
        formulas.logits[full](place, scores.at(key, side), weights.at(key, x));
        if (formulas.gates) formulas.gates(place, gates.at(key, 0));
      });
      formulas.softmax && !formulas.gates && !p.dropout ? differentiate<true>(m, x) : differentiate<false>(m, x);
      m.each_place(x, [&](const Place& place, int64_t key, bool full) {
        formulas.grads[full](place, scores.at(key, side), grads.at(key, x), gates.at(key, 0));
      });
    }
    m.weigh(k, grads, 2 * m.strip, dq, ONES);
  }

  // sums[key] += the sum of tile[key][query] * rows[query], over the queries from `begin` to `end`
  void add_product(Tile& tile, Rows& rows, float* sums, int64_t key, int64_t keys, int begin, int end) {
    Left left = {reinterpret_cast<float*>(tile.at(key, 0)) + begin, PITCH * LANES, 1};
    int64_t pitch = rows.pitch / LANES, vectors = ceil_div(rows.dim, LANES);
    for (int64_t x = 0; x < vectors; x += 2)
      multiply(left, {rows.buffer.vectors() + begin * pitch + x, pitch},
               {reinterpret_cast<Float*>(sums) + key * pitch + x, pitch}, keys, end - begin,
               std::min<int64_t>(2, vectors - x), ONES, ahead);
  }

  // Each group of keys meets the queries from its first live strip to its last. Groups that agree go together.
  void add_to_keys(const Block& block, const Span& span, int64_t cell, int64_t keys) {
    int begins[CELL / GROUP], ends[CELL / GROUP], groups = ceil_div(keys, GROUP);
    for (int group = 0; group < groups; group++) {
      auto is_live = [&](int strip) { return span.live[strip] >> group & 1; };
      int &begin = begins[group] = 0, &end = ends[group] = block.strips;
      while (begin < end && !is_live(begin)) begin++;
      while (begin < end && !is_live(end - 1)) end--;
      for (int strip = begin; strip < end; strip++)
        for (int n = 0; !is_live(strip) && n < 2 * GROUP; n++)
          *weights.at(group * GROUP + n / 2, 2 * strip + n % 2) = *grads.at(group * GROUP + n / 2, 2 * strip + n % 2) =
              Float{};
    }
    float* dk = key_sums.cell(sums, cell, spare).floats();
    for (int group = 0, next; group < groups; group = next) {
      for (next = group + 1; next < groups && begins[next] == begins[group] && ends[next] == ends[group];) next++;
      int64_t key = group * GROUP, count = std::min<int64_t>(next * GROUP, keys) - key;
      int begin = begins[group] * STRIP, end = std::min(ends[group] * STRIP, block.rows);
      if (begin >= end) continue;
      add_product(grads, q_rows, dk, key, count, begin, end);
      add_product(weights, grad_rows, dk + CELL * key_sums.key_pitch, key, count, begin, end);
    }
  }

  void visit(Block& block, const Span& span) {
    each_cell(
        block, span, {&k, &v, p.paired() ? &k_pairs : nullptr}, ahead, [&](const Meeting& m) { meet(m); },
        [&](int64_t cell, int64_t keys) { add_to_keys(block, span, cell, keys); });
  }

  void sweep(Block block) {
    few.start(block);
    q.read(p.scored_q(), block), q_rows.read(p.q, block);
    grad.read(p.grad, block), grad_rows.read(p.grad, block);
    if (formulas.softmax) read_statistics(block);
    if (p.dropout) dropout.start(block);
    for (int strip = 0; strip < block.strips; strip++) dq.clear(strip);
    Span again = every_cell(block);
    for (int x = 0; x < block.vectors && formulas.revisits; x++)
      if (union_of(block.get(p.stats, x, REVISITED) != 0.0f)) again.live[x / 2] = ALL;
    for (Span span : map.line(block)) {
      for (int strip = 0; strip < block.strips; strip++) span.live[strip] &= ~again.live[strip];
      visit(block, span);
    }
    visit(block, again);
    dq.write(p.dq, block);
  }

  // Parts count from the last blocks, which tend to be the longest.
  void run(int64_t b, int64_t kv_head, const Jobs::Job& job, int64_t chunk) {
    b + 1 < job.b + job.batches ? ahead.aim(p, b + 1, kv_head) : ahead.aim(p, job.b, kv_head + 1);
    sums = CellSums(p.keys_of(b) / CELL + 1);
    int64_t begin = (job.parts - 1 - job.part) * jobs.length, end = std::min(begin + jobs.length, blocks.count(b));
    for (int64_t head = kv_head * p.group(); head < (kv_head + 1) * p.group(); head += blocks.fold)
      for (int64_t number = begin; number < end; number++) sweep(Block(blocks, b, head, number, chunk));
    key_sums.submit(b, kv_head, job.part, job.parts, std::move(sums), spare);
  }

 public:
  Backward(const Blocks& blocks, const TileMap& map, const Jobs& jobs, KeySums& key_sums)
      : p(blocks.p), formulas(*p.formulas), blocks(blocks), map(map), jobs(jobs), key_sums(key_sums) {}

  void operator()(int64_t chunk) {
    int64_t count = jobs.list.size();
    for (int64_t n = chunk * count / jobs.chunks; n < (chunk + 1) * count / jobs.chunks; n++) {
      const Jobs::Job& job = jobs.list[n];
      for (int64_t h = job.kv_head; h < job.kv_head + job.kv_heads; h++)
        for (int64_t b = job.b; b < job.b + job.batches; b++) run(b, h, job, chunk);
    }
  }
};
