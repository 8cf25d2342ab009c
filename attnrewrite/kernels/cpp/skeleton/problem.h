// The arguments of a pass, as problem.py lays them out, and the threads that work on them.
#pragma once
#include <algorithm>
#include <atomic>
#include <memory>
#include <vector>

#include "formulas.h"

enum Dtype : int64_t { SINGLE, HALF, BFLOAT };
enum Statistic { PEAK, TOTAL, REVISITED };  // a row's total is zero if it has no weights

// A tensor [batch, heads, tokens, features]. Those that a pass writes are float32.
struct View {
  void* data;
  Dtype dtype;
  int64_t strides[4];

  int64_t offset(int64_t b, int64_t h, int64_t token) const {
    return b * strides[0] + h * strides[1] + token * strides[2];
  }
  float* floats() const { return static_cast<float*>(data); }

  template <class Use> void typed(Use use) const {
    if (dtype == SINGLE) use(static_cast<const float*>(data));
    else if (dtype == HALF) use(static_cast<const Half*>(data));
    else use(static_cast<const BFloat*>(data));
  }
};

struct Problem {
  View q, k, v, out, stats, sink, key_norm, grad, lse_grad, dq, dk, dv, dsink;
  View q_pairs, k_pairs;  // if set, bfloat16 q and k as float32 of half the size, from which the scores come
  const int64_t *query_offsets, *key_offsets;  // null unless sequences are jagged
  int64_t* env;
  const Formulas* formulas;
  int32_t (*parallel_for)(int64_t begin, int64_t end, int64_t grain, void (*)(int64_t, int64_t, void*), void*);
  int64_t batch, heads, kv_heads, queries, keys, dim, value_dim, low, high, threads, seed, counts_padding;
  // Learned gradients. Small ones have a copy for each chunk of the work; threads share a large one, and may then
  // differ only on an axis that it is indexed by.
  int64_t learns, chunks, splits_batch, splits_heads, splits_queries;
  double dropout, padding, underflow;

  bool paired() const { return q_pairs.data; }
  const View& scored_q() const { return paired() ? q_pairs : q; }
  const View& scored_k() const { return paired() ? k_pairs : k; }
  int64_t scored_dim() const { return paired() ? dim / 2 : dim; }
  int64_t group() const { return heads / kv_heads; }
  int64_t first_query(int64_t b) const { return query_offsets ? query_offsets[b] : 0; }
  int64_t first_key(int64_t b) const { return key_offsets ? key_offsets[b] : 0; }
  int64_t queries_of(int64_t b) const {
    return query_offsets ? std::min(queries, query_offsets[b + 1] - first_query(b)) : queries;
  }
  int64_t keys_of(int64_t b) const { return key_offsets ? std::min(keys, key_offsets[b + 1] - first_key(b)) : keys; }
};

INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Zeroed vectors that start on a cache line.
class Buffer {
  struct alignas(64) Line {
    Float vectors[16 / LANES];
  };
  std::vector<Line> lines;

 public:
  explicit Buffer(int64_t vectors = 0) : lines(ceil_div(vectors, 16 / LANES)) {}
  Float* vectors() { return reinterpret_cast<Float*>(lines.data()); }
  float* floats() { return reinterpret_cast<float*>(lines.data()); }
  bool empty() const { return lines.empty(); }
  void clear() { __builtin_memset(floats(), 0, lines.size() * sizeof(Line)); }
};

// Tiny weights times values give subnormal numbers, each of which costs some processors a hundred cycles.
struct FlushToZero {
#ifdef __SSE__
  unsigned before = __builtin_ia32_stmxcsr();
  FlushToZero() { __builtin_ia32_ldmxcsr(before | 0x8000); }
  ~FlushToZero() { __builtin_ia32_ldmxcsr(before); }
#endif
};

// Each of torch's threads makes a worker with `make_worker`, and calls it with the next `grain` tasks until none is
// left.
template <class MakeWorker> void in_parallel(const Problem& p, int64_t tasks, int64_t grain, MakeWorker make_worker) {
  std::atomic<int64_t> next{0};
  std::atomic<bool> short_of_memory{false};
  auto work = [&] {
    [[maybe_unused]] FlushToZero flush;
    try {
      auto worker = make_worker();
      for (int64_t first; (first = next.fetch_add(grain)) < tasks;)
        for (int64_t task = first; task < std::min(first + grain, tasks); task++) worker(task);
    } catch (const std::bad_alloc&) {
      short_of_memory = true, next = tasks;
    }
  };
  auto call = [](int64_t, int64_t, void* context) { (*static_cast<decltype(work)*>(context))(); };
  p.parallel_for(0, std::min(tasks, p.threads), 1, call, &work);
  if (short_of_memory) throw std::bad_alloc();
}
