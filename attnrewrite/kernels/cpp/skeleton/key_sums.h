// The gradients of keys and values. Threads that split the queries of a head add their parts in a fixed order.
#pragma once
#include <mutex>

#include "blocks.h"

// One part's sums. A cell gets memory when it is first touched, and holds its keys' rows and then its values'.
typedef std::vector<Buffer> CellSums;

class KeySums {
  struct Head {
    std::mutex lock;
    int64_t next = 0;
    std::vector<CellSums> waiting;
  };
  const Problem& p;
  std::vector<Head> heads;

  void write(const View& view, int64_t offset, const float* row, int64_t dim, bool add) const {
    float* to = view.floats() + offset;
    int64_t n = 0, stride = view.strides[3];
    for (; stride == 1 && n + LANES <= dim; n += LANES)
      store(to + n, (add ? load<Float>(to + n) : Float{}) + (row ? load<Float>(row + n) : Float{}));
    for (; n < dim; n++) to[n * stride] = (add ? to[n * stride] : 0) + (row ? row[n] : 0);
  }

  void write(int64_t b, int64_t kv_head, CellSums& sums, bool add) const {
    for (int64_t cell = 0; cell < int64_t(sums.size()); cell++) {
      const float* rows = sums[cell].empty() ? nullptr : sums[cell].floats();
      for (int64_t n = 0; n < std::min<int64_t>(CELL, p.keys_of(b) - cell * CELL) && (rows || !add); n++) {
        int64_t token = p.first_key(b) + cell * CELL + n;
        write(p.dk, p.dk.offset(b, kv_head, token), rows ? rows + n * key_pitch : nullptr, p.dim, add);
        write(p.dv, p.dv.offset(b, kv_head, token), rows ? rows + CELL * key_pitch + n * value_pitch : nullptr,
              p.value_dim, add);
      }
    }
  }

 public:
  const int64_t key_pitch = Rows::pitch_of(p.dim), value_pitch = Rows::pitch_of(p.value_dim);

  explicit KeySums(const Problem& p) : p(p), heads(p.batch * p.kv_heads) {}

  Buffer& cell(CellSums& sums, int64_t number, CellSums& spare) const {
    if (sums[number].empty() && spare.empty()) sums[number] = Buffer(CELL * (key_pitch + value_pitch) / LANES);
    if (sums[number].empty()) {
      sums[number] = std::move(spare.back());
      spare.pop_back();
      sums[number].clear();
    }
    return sums[number];
  }

  // Writes every part whose turn has come, and hands their memory to `spare`.
  void submit(int64_t b, int64_t kv_head, int64_t part, int64_t parts, CellSums sums, CellSums& spare) {
    Head& head = heads[b * p.kv_heads + kv_head];
    std::lock_guard<std::mutex> guard(head.lock);
    head.waiting.resize(parts);
    head.waiting[part] = std::move(sums);
    for (; head.next < parts && !head.waiting[head.next].empty(); head.next++) {
      CellSums done = std::move(head.waiting[head.next]);
      write(b, kv_head, done, head.next > 0);
      for (Buffer& buffer : done)
        if (!buffer.empty()) spare.push_back(std::move(buffer));
    }
  }
};
