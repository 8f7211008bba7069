#include "grid.h"

#include <algorithm>
#include <array>
#include <random>
#include <vector>

#include "cuda/device.h"
#include "fiber.h"

namespace emulator {
namespace {

using lite::cuda::LaneValue;

constexpr int kLanes = 32;

// Releases its threads when all have arrived from the same source line.
struct Barrier {
  int line = 0;
  std::vector<int> waiting;
};

struct Warp {
  std::vector<int> ready;  // threads that can run
  Barrier barrier;
  // Exchanges alternate between the two, so that a lane can start one while others end the last.
  std::array<LaneValue, kLanes> values[2];
};

struct Block {
  std::vector<int> ready;  // warps that can run
  Barrier barrier;
};

struct Thread {
  Fiber fiber;
  unsigned exchange_count = 0;
};

class Grid {
 public:
  static inline Grid* active;

  Grid(const SchedulerConfig& schedule, int block_count, int threads,
       const std::function<void()>& kernel)
      : schedule_(schedule),
        kernel_(kernel),
        block_size_(threads),
        random_(schedule.seed),
        warps_(block_count * threads / kLanes),
        blocks_(block_count) {
    for (int thread = 0; thread < block_count * threads; ++thread) {
      threads_.push_back({Fiber([] { active->run_thread(); })});
      wake(thread);
    }
  }

  bool run() {
    active = this;
    // `wake` may list the running block or warp again, so one may be picked with nothing to do.
    while (!ready_.empty()) {
      Block& block = blocks_[pop_random(ready_)];
      while (!block.ready.empty()) {
        Warp& warp = warps_[pop_random(block.ready)];
        while (!warp.ready.empty()) resume(pop_random(warp.ready));
      }
    }
    return finished_count_ == threads_.size();
  }

  void sync_block(const char* file, int line) {
    block_barrier_count += current_ % block_size_ == 0;
    if (!is_dropped(file, line)) wait(blocks_[current_ / block_size_].barrier, block_size_, line);
  }

  void sync_grid(const char* file, int line) {
    if (!is_dropped(file, line)) wait(grid_barrier_, threads_.size(), line);
  }

  const std::array<LaneValue, kLanes>& exchange(const LaneValue& value) {
    Warp& warp = warps_[current_ / kLanes];
    auto& values = warp.values[threads_[current_].exchange_count++ % 2];
    values[current_ % kLanes] = value;
    wait(warp.barrier, kLanes, 0);
    return values;
  }

 private:
  void resume(int thread) {
    current_ = thread;
    lite::cuda::context = {thread % block_size_, thread / block_size_,
                           static_cast<int>(blocks_.size())};
    scheduler_.switch_to(threads_[thread].fiber);
  }

  void run_thread() {
    kernel_();
    ++finished_count_;
    threads_[current_].fiber.exit_to(scheduler_);
  }

  void wait(Barrier& barrier, std::size_t size, int line) {
    if (barrier.waiting.empty()) barrier.line = line;
    // A thread that comes from another line is never woken, which `run` reports.
    if (barrier.line == line) barrier.waiting.push_back(current_);
    if (barrier.waiting.size() == size) {
      for (int thread : barrier.waiting) wake(thread);
      barrier.waiting.clear();
    }
    threads_[current_].fiber.switch_to(scheduler_);
  }

  void wake(int thread) {
    Warp& warp = warps_[thread / kLanes];
    Block& block = blocks_[thread / block_size_];
    if (block.ready.empty()) ready_.push_back(thread / block_size_);
    if (warp.ready.empty()) block.ready.push_back(thread / kLanes);
    warp.ready.push_back(thread);
  }

  int pop_random(std::vector<int>& list) {
    std::swap(list[static_cast<unsigned>(random_()) % static_cast<unsigned>(list.size())],
              list.back());
    const int popped = list.back();
    list.pop_back();
    return popped;
  }

  bool is_dropped(const char* file, int line) const {
    const std::string& location = schedule_.dropped_barrier;
    return !location.empty() && location == file + (":" + std::to_string(line));
  }

  const SchedulerConfig& schedule_;
  const std::function<void()>& kernel_;
  const int block_size_;
  std::mt19937 random_;
  Fiber scheduler_;
  std::vector<Thread> threads_;
  std::vector<Warp> warps_;
  std::vector<Block> blocks_;
  std::vector<int> ready_;  // blocks that can run
  Barrier grid_barrier_;
  int current_ = 0;
  std::size_t finished_count_ = 0;
};

}  // namespace

bool run_grid(const SchedulerConfig& schedule, int block_count, int threads,
              const std::function<void()>& kernel) {
  return Grid(schedule, block_count, threads, kernel).run();
}

}  // namespace emulator

namespace lite::cuda {

using emulator::Grid;

ThreadContext context;

void sync_block(const char* file, int line) { Grid::active->sync_block(file, line); }
void sync_grid(const char* file, int line) { Grid::active->sync_grid(file, line); }
const std::array<LaneValue, 32>& exchange(const LaneValue& value) {
  return Grid::active->exchange(value);
}

}  // namespace lite::cuda
