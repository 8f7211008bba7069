// Everything the kernel takes from CUDA. tests/emulator/cuda/device.h has the same names, which
// lets a host compiler build and run the kernel's own source.
#pragma once

#include <cooperative_groups.h>

#include <cstring>

#define LITE_DEVICE __device__ __forceinline__
#define LITE_UNROLL _Pragma("unroll")
#define LITE_NO_UNROLL _Pragma("unroll 1")

namespace lite::cuda {

// Returns x, opaque to loop-invariant code motion. Otherwise the compiler hoists every address
// computation out of the loop over tiles, and then runs out of registers.
LITE_DEVICE unsigned prevent_hoisting(unsigned x) {
  asm volatile("" : "+r"(x));
  return x;
}

LITE_DEVICE int thread_index() { return prevent_hoisting(threadIdx.x); }
LITE_DEVICE int block_index() { return prevent_hoisting(blockIdx.x); }
LITE_DEVICE int block_count() { return gridDim.x; }

LITE_DEVICE void sync_block() { __syncthreads(); }
// Also makes every block's writes to global memory visible. Needs a cooperative launch.
LITE_DEVICE void sync_grid() { cooperative_groups::this_grid().sync(); }

// Returns the x of the lane whose index is this one's XOR `mask`. The whole warp must call it.
template <class X>
LITE_DEVICE X shuffle_xor(X x, int mask) {
  int words[sizeof(X) / sizeof(int)];
  static_assert(sizeof(words) == sizeof(X));
  memcpy(words, &x, sizeof(X));
  LITE_UNROLL
  for (int& word : words) word = __shfl_xor_sync(~0u, word, mask);
  memcpy(&x, words, sizeof(X));
  return x;
}
// Bit n is lane n's predicate. The whole warp must call it.
LITE_DEVICE unsigned ballot(bool predicate) { return __ballot_sync(~0u, predicate); }

// 1 / sqrt(x) for a normal x > 0, to 2 ulp in float and 1 ulp in double.
LITE_DEVICE float inverse_sqrt(float x) {
  // rsqrtf is this instruction and three more, which handle a subnormal x.
  asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
LITE_DEVICE double inverse_sqrt(double x) { return rsqrt(x); }

}  // namespace lite::cuda
