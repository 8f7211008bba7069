// The kernel's entry point and its launch: the only file that nvcc compiles.
#include "cuda/launch.h"

#include <cuda_runtime.h>

#include <stdexcept>

#include "cuda/penalty_kernel.h"

namespace lite::cuda {
namespace {

// With two blocks on a multiprocessor, one computes while the other waits for its next chunk.
template <class T, int kTile>
__global__ void __launch_bounds__(kThreads, 2)
    laplacian_penalty(const PenaltyArgs<T> args, const Plan<T> plan) {
  __shared__ SharedMemory<T, kTile> shared;
  PenaltyKernel<T, kTile>(args, plan, shared).run();
}

void check_status(cudaError_t status) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status));
}

int get_attribute(cudaDeviceAttr name, int device) {
  int value = 0;
  check_status(cudaDeviceGetAttribute(&value, name, device));
  return value;
}

// A grid barrier needs all blocks on the GPU at once, so this count limits a cooperative launch.
template <class Kernel>
int count_resident_blocks(Kernel kernel, int device) {
  int per_multiprocessor = 0;
  check_status(
      cudaOccupancyMaxActiveBlocksPerMultiprocessor(&per_multiprocessor, kernel, kThreads, 0));
  return per_multiprocessor * get_attribute(cudaDevAttrMultiProcessorCount, device);
}

}  // namespace

template <class T>
void launch_penalty(const PenaltyArgs<T>& args, const Plan<T>& plan, int device, void* stream) {
  check_status(cudaSetDevice(device));
  dispatch_tile_size(plan, [&](auto tile) {
    const auto kernel = laplacian_penalty<T, decltype(tile)::value>;
    const auto grid_size = std::min<Index>(plan.item_count, count_resident_blocks(kernel, device));
    const void* parameters[] = {&args, &plan};
    // Up to CUDA 12.5, the overload for a typed pointer does not accept a function.
    check_status(cudaLaunchCooperativeKernel(
        reinterpret_cast<const void*>(kernel), static_cast<unsigned>(grid_size), kThreads,
        const_cast<void**>(parameters), 0, static_cast<cudaStream_t>(stream)));
  });
}
template void launch_penalty(const PenaltyArgs<float>&, const Plan<float>&, int, void*);
template void launch_penalty(const PenaltyArgs<double>&, const Plan<double>&, int, void*);

std::string get_unsupported_reason(int device) {
  try {
    check_status(cudaSetDevice(device));  // fails if the driver is older than this runtime
    cudaFuncAttributes unused;
    // Fails if the module has no code for this GPU's architecture.
    check_status(cudaFuncGetAttributes(&unused, laplacian_penalty<float, kNarrowTile>));
    return get_attribute(cudaDevAttrCooperativeLaunch, device) ? "" : "no cooperative launch";
  } catch (const std::runtime_error& error) {
    return error.what();
  }
}

std::vector<int> get_architectures() {
  std::vector<int> list{__CUDA_ARCH_LIST__};
  for (int& architecture : list) architecture /= 10;
  return list;
}

int get_runtime_version() { return CUDART_VERSION; }

}  // namespace lite::cuda
