// What the library that is generated for a spec offers to the core, which is the same for all specs.
#pragma once
#include "memory.h"

constexpr int CELL = 64;          // keys in a tile
constexpr int GROUP = 4;          // keys that are skipped together
constexpr int STRIP = 2 * LANES;  // queries that skip them together
constexpr int BLOCK = 128;        // queries in a tile, at most
constexpr int VECTORS = BLOCK / LANES, STRIPS = BLOCK / STRIP;
constexpr int PITCH = VECTORS + 2;  // a tile is Float[CELL][PITCH]; a power of two would crowd the cache's sets

// One vector of queries against a run of keys. Tiles are passed as pointers to the first of those keys.
struct Place {
  Int h, i;   // lanes without a query repeat the last one
  int lanes;  // how many have one
  int64_t b, first, count;
  int64_t chunk;  // which copy of the learned gradients to add to
  int64_t* env;   // see `Slots` in printer.py
};

enum Verdict { EMPTY, PARTIAL, FULL };

struct Formulas {
  bool softmax, zero_nan_rows, revisits, by_batch, by_head;
  int terms;
  // These two are indexed by whether all pairs are full. `grads` turns the logits' gradients into the scores'.
  void (*logits[2])(const Place&, const Float* scores, Float* logits);
  void (*grads[2])(const Place&, const Float* scores, Float* grads, const Float* gate_grads);
  void (*gates)(const Place&, Float* gates);  // null without a gate
  // Sets a bit for each group of keys with a live pair, and for each with a pair that is not full.
  void (*survey)(const Place&, Int* live, Int* partial);
  // Widens the extremes of the terms of the queries, or of the keys, to hold for the tokens `i`.
  void (*bound[2])(const Place&, int64_t* extremes);
  Verdict (*judge)(const int64_t* rows, const int64_t* columns);
  void (*ceiling)(Float* bound);
};

// Helpers of the generated code

INLINE void note(int64_t* extremes, Long x) {
  for (int lane = 0; lane < LANES; lane++) {
    extremes[0] = minimum(extremes[0], x[lane]);
    extremes[1] = maximum(extremes[1], x[lane]);
  }
}

// The matcher makes no index that is out of range, but a stored spec might hold one.
template <class T> INLINE T inside(T index, int64_t size, Mask& stray) {
  auto outside = (index < like(index, 0)) | (like(index, size) <= index);
  if constexpr (sizeof(T) == sizeof(int64_t)) return stray |= as_mask(bool(outside)), outside ? 0 : index;
  else return stray |= outside, where(outside, T{}, index);
}

// Whether the call may go on. If not, it leaves word in `env[0]`.
INLINE bool accept(Mask stray, int64_t* env) {
  if (!union_of(stray)) return true;
  __atomic_store_n(env, 1, __ATOMIC_RELAXED);
  return false;
}
