// Runs a cooperative grid on one host thread, with a fiber for each CUDA thread.
//
// The scheduler picks a block, one of its warps and one of that warp's lanes at random, and lets
// each run as far ahead of its peers as barriers and shuffles allow. So a missing barrier shows as
// a stale or overwritten value. Round-robin scheduling would keep the blocks in lockstep, and hide
// it.
#pragma once

#include <functional>
#include <string>

namespace emulator {

struct SchedulerConfig {
  unsigned seed;
  int block_count;              // maximum resident at once
  std::string dropped_barrier;  // "file:line" of a barrier to ignore, for fault injection
};

// How often a block has passed a block barrier, over all grids so far.
inline long block_barrier_count = 0;

// Returns false if threads were left waiting at a barrier that others never reached.
bool run_grid(const SchedulerConfig& schedule, int block_count, int threads,
              const std::function<void()>& kernel);

}  // namespace emulator
