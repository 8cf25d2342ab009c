// The entry points. Each returns zero if it ran out of memory.
#include "backward.h"
#include "forward.h"

template <class Pass> static bool run(const Problem& p, Pass pass) {
  try {
    Blocks blocks(p);
    pass(blocks, TileMap(blocks));
    return true;
  } catch (const std::bad_alloc&) {
    return false;
  }
}

extern "C" __attribute__((visibility("default"))) int forward(const Problem* p) {
  return run(*p, [&](const Blocks& blocks, const TileMap& map) {
    in_parallel(*p, blocks.total(), Lookahead::grain(*p, blocks.total()), [&] { return Forward(blocks, map); });
  });
}

extern "C" __attribute__((visibility("default"))) int backward(const Problem* p) {
  return run(*p, [&](const Blocks& blocks, const TileMap& map) {
    Jobs jobs(blocks);
    KeySums key_sums(*p);
    in_parallel(*p, jobs.chunks, Lookahead::grain(*p, jobs.chunks),
                [&] { return Backward(blocks, map, jobs, key_sums); });
  });
}
