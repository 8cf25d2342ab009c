// The products over an edge list, for rows of FEATURES floats. edge_loops.py defines that, and mirrors `Problem`.

#include <algorithm>
#include <cstdint>
#include <cstring>

#define EXPORT extern "C" __attribute__((visibility("default")))

struct Table {
  float* data;
  int64_t row_stride, head_stride;

  float* at(int64_t row, int64_t head) const { return data + row * row_stride + head * head_stride; }
};

struct Problem {
  Table near, far, per_edge;
  const int64_t *order, *offsets, *far_rows;
  int64_t rows, heads, tasks;
  int32_t (*parallel_for)(int64_t, int64_t, int64_t, void (*)(int64_t, int64_t, void*), void*);
};

namespace {

constexpr int WIDTH = FEATURES >= LANES ? LANES : FEATURES >= 8 ? 8 : 4;
constexpr int WHOLE = FEATURES / WIDTH * WIDTH;
constexpr int EDGES_AHEAD = 6, FLOATS_AHEAD = 128, CACHE_LINE = 16;
typedef float Vector __attribute__((vector_size(WIDTH * 4), aligned(4)));

const Vector& vector_at(const float* x) { return *reinterpret_cast<const Vector*>(x); }

template <int COUNT>
float sum_of_lanes(const float* lanes) {
  if constexpr (COUNT == 4) {
    return (lanes[0] + lanes[2]) + (lanes[1] + lanes[3]);
  } else {
    typedef float Half __attribute__((vector_size(COUNT * 2), aligned(4)));
    Half sum = reinterpret_cast<const Half*>(lanes)[0] + reinterpret_cast<const Half*>(lanes)[1];
    return sum_of_lanes<COUNT / 2>(reinterpret_cast<const float*>(&sum));
  }
}

float dot(const float* a, const float* b) {
  Vector sums = {};
  for (int f = 0; f < WHOLE; f += WIDTH) sums += vector_at(a + f) * vector_at(b + f);
  float sum = sum_of_lanes<WIDTH>(reinterpret_cast<const float*>(&sums));
  for (int f = WHOLE; f < FEATURES; f++) sum += a[f] * b[f];
  return sum;
}

void add_weighted(float* sum, float weight, const float* x) {
  for (int f = 0; f < WHOLE; f += WIDTH) *reinterpret_cast<Vector*>(sum + f) += weight * vector_at(x + f);
  for (int f = WHOLE; f < FEATURES; f++) sum[f] += weight * x[f];
}

// Tasks get equal counts of rows plus edges.
int64_t first_row(const Problem& p, int64_t task) {
  int64_t work = (p.offsets[p.rows] + p.rows) * task / p.tasks;
  auto is_earlier = [&](const int64_t& offset) { return offset + (&offset - p.offsets) < work; };
  return std::partition_point(p.offsets, p.offsets + p.rows, is_earlier) - p.offsets;
}

template <bool SUMS>
void run_tasks(int64_t begin, int64_t end, void* problem) {
  const Problem p = *static_cast<const Problem*>(problem);
  const int64_t last_edge = p.offsets[p.rows] - 1, end_row = first_row(p, end);
  const int64_t prefetched = std::min<int64_t>(FLOATS_AHEAD, p.far.head_stride == FEATURES ? p.heads * FEATURES : FEATURES);
  for (int64_t row = first_row(p, begin); row < end_row; row++) {
    if (SUMS) std::memset(p.near.at(row, 0), 0, p.heads * FEATURES * sizeof(float));
    for (int64_t place = p.offsets[row]; place < p.offsets[row + 1]; place++) {
      int64_t edge = p.order[place], far = p.far_rows[edge], ahead = p.order[std::min(place + EDGES_AHEAD, last_edge)];
      __builtin_prefetch(p.far_rows + p.order[std::min(place + 3 * EDGES_AHEAD, last_edge)]);
      __builtin_prefetch(p.per_edge.at(ahead, 0));
      for (int64_t f = 0; f < prefetched; f += CACHE_LINE) __builtin_prefetch(p.far.at(p.far_rows[ahead], 0) + f);
      for (int64_t head = 0; head < p.heads; head++) {
        if (SUMS) add_weighted(p.near.at(row, head), *p.per_edge.at(edge, head), p.far.at(far, head));
        else *p.per_edge.at(edge, head) = dot(p.near.at(row, head), p.far.at(far, head));
      }
    }
  }
}

}  // namespace

EXPORT int32_t edge_dots(Problem* p) { return p->parallel_for(0, p->tasks, 1, run_tasks<false>, p); }

EXPORT int32_t edge_sums(Problem* p) { return p->parallel_for(0, p->tasks, 1, run_tasks<true>, p); }

// A stable counting sort. `offsets` starts as zeros.
EXPORT void sort_edges(const int64_t* rows, int64_t edges, int64_t count, int64_t* order, int64_t* offsets) {
  for (int64_t edge = 0; edge < edges; edge++) offsets[rows[edge]]++;
  for (int64_t row = 0; row < count; row++) offsets[row + 1] += offsets[row];
  for (int64_t edge = edges - 1; edge >= 0; edge--) order[--offsets[rows[edge]]] = edge;
}
