// A short head spends a quarter of its time waiting for memory. So the products ask for the next one, a few lines each.
#pragma once
#include "problem.h"

class Lookahead {
  static constexpr int LONGEST = 2 * BLOCK, LINE = 64, LINES_AT_ONCE = 12;
  struct Range {
    const char* row;
    int64_t rows, pitch, size;
  };
  std::vector<Range> ranges;
  int64_t done = 0;  // bytes of the last range's first row

  void add(const View& view, int64_t b, int64_t head, int64_t rows, int64_t dim) {
    int64_t bytes = view.dtype == SINGLE ? 4 : 2, offset = view.offset(b, head, 0);
    if (view.data && view.strides[3] == 1 && rows)
      ranges.push_back(
          {static_cast<const char*>(view.data) + offset * bytes, rows, view.strides[2] * bytes, dim * bytes});
  }

 public:
  static bool pays(const Problem& p) {
    return std::max(p.queries, p.keys) <= LONGEST && p.group() == 1 && !p.query_offsets;
  }

  // How many tasks a thread takes at once, so that the next head is mostly its own.
  static int64_t grain(const Problem& p, int64_t tasks) { return pays(p) ? ceil_div(tasks, 32 * p.threads) : 1; }

  // The head after the last is the first of the next batch.
  void aim(const Problem& p, int64_t b, int64_t head) {
    ranges.clear(), done = 0;
    if (head == p.heads) b++, head = 0;
    if (!pays(p) || b == p.batch) return;
    add(p.dk, b, head, p.keys, p.dim), add(p.dv, b, head, p.keys, p.value_dim);
    add(p.dq, b, head, p.queries, p.dim), add(p.out, b, head, p.queries, p.value_dim);
    add(p.k, b, head, p.keys, p.dim), add(p.v, b, head, p.keys, p.value_dim);
    add(p.q, b, head, p.queries, p.dim), add(p.grad, b, head, p.queries, p.value_dim);
  }

  void step() {
    for (int n = 0; n < LINES_AT_ONCE && !ranges.empty(); n++) {
      Range& range = ranges.back();
      __builtin_prefetch(range.row + done, 0, 2);
      if ((done += LINE) < range.size) continue;
      done = 0, range.row += range.pitch;
      if (!--range.rows) ranges.pop_back();
    }
  }
};
