// What the bindings need from the CUDA runtime, declared without its headers. launch.cu defines it
// for GPUs, and tests/emulator for the host.
#pragma once

#include <string>
#include <vector>

#include "cuda/plan.h"
#include "penalty_args.h"

namespace lite::cuda {

// Enqueues the kernel on `stream` without waiting. Makes `device` the thread's current device.
// Throws std::runtime_error on a CUDA error.
template <class T>
void launch_penalty(const PenaltyArgs<T>& args, const Plan<T>& plan, int device, void* stream);

// Why the kernel can't run on `device`, or "" if it can. Makes `device` current.
std::string get_unsupported_reason(int device);

std::vector<int> get_architectures();  // those compiled: 90 for sm_90
int get_runtime_version();             // 13000 for CUDA 13.0

}  // namespace lite::cuda
