// csrc/cuda/launch.h for the host.
#include "cuda/launch.h"

#include <cstring>
#include <stdexcept>

#include "cuda/penalty_kernel.h"
#include "grid.h"

namespace {

emulator::SchedulerConfig schedule;

// Bytes of all ones are a NaN in both float and double.
void poison(void* memory, std::size_t bytes) {
  if (memory) std::memset(memory, 0xff, bytes);
}

}  // namespace

extern "C" [[gnu::visibility("default")]] void set_schedule(unsigned seed, int block_count,
                                                            const char* dropped_barrier) {
  schedule = {seed, block_count, dropped_barrier};
}

extern "C" [[gnu::visibility("default")]] long get_block_barrier_count() {
  return emulator::block_barrier_count;
}

namespace lite::cuda {

template <class T>
void launch_penalty(const PenaltyArgs<T>& args, const Plan<T>& plan, int, void*) {
  poison(plan.scratch.extents, plan.scratch_bytes);  // the first array
  poison(args.value, args.member_count * sizeof(T));
  poison(args.dz, args.member_count * args.b * args.r * sizeof(T));
  poison(args.dh, args.member_count * args.b * args.m * sizeof(T));
  poison(args.dbandwidth, args.member_count * sizeof(T));
  dispatch_tile_size(plan, [&](auto tile) {
    constexpr int kTile = decltype(tile)::value;
    const int block_count =
        static_cast<int>(std::min<Index>(plan.item_count, schedule.block_count));
    std::vector<SharedMemory<T, kTile>> shared(block_count);
    poison(shared.data(), block_count * sizeof(shared[0]));
    const bool finished = emulator::run_grid(schedule, block_count, kThreads, [&] {
      PenaltyKernel<T, kTile>(args, plan, shared[block_index()]).run();
    });
    if (!finished) throw std::runtime_error("deadlock: some threads never reached a barrier");
  });
}
template void launch_penalty(const PenaltyArgs<float>&, const Plan<float>&, int, void*);
template void launch_penalty(const PenaltyArgs<double>&, const Plan<double>&, int, void*);

std::string get_unsupported_reason(int) { return ""; }
std::vector<int> get_architectures() { return {}; }
int get_runtime_version() { return 0; }

}  // namespace lite::cuda
