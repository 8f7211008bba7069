// Python bindings of the CUDA kernel. Tensors are passed as addresses: lite_ext/ops/cuda.py owns
// the memory and guarantees its layout.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <cstdint>

#include "cuda/launch.h"

namespace lite::cuda {
namespace {

namespace py = pybind11;

using namespace py::literals;
using Address = std::uintptr_t;
using TuningFields = std::array<Index, 2>;

template <class T>
T* as_pointer(Address address) {
  return reinterpret_cast<T*>(address);
}

template <class T>
Plan<T> build_plan(Shape shape, bool relative, bool gradients, TuningFields tuning,
                   Address scratch) {
  return make_plan<T>(shape, relative, gradients, {tuning[0], tuning[1]},
                      as_pointer<char>(scratch));
}

template <class T>
Index get_scratch_bytes(Shape shape, bool relative, bool gradients, TuningFields tuning) {
  return build_plan<T>(shape, relative, gradients, tuning, 0).scratch_bytes;
}

// For tests and benchmarks: the plan of a call with a relative sigma and gradients.
template <class T>
py::dict describe_plan(Shape shape, TuningFields tuning) {
  const Plan<T> plan = build_plan<T>(shape, true, true, tuning, 0);
  return py::dict("tile"_a = plan.tile, "tile_count"_a = plan.tile_count,
                  "item_count"_a = plan.item_count, "half_item_count"_a = plan.half.item_count,
                  "split_count"_a = plan.full.split_count, "cached_offsets"_a = plan.cached_offsets,
                  "slice_count"_a = plan.slice_count);
}

template <class T>
void compute_penalty(Shape shape, Address z, Address h, Address mask, Address bandwidths,
                     double bandwidth, bool relative, std::array<Address, 4> outputs,
                     Address scratch, TuningFields tuning, int device, Address stream) {
  const auto [member_count, b, r, m] = shape;
  const auto [value, dz, dh, dbandwidth] = outputs;
  const PenaltyArgs<T> args({member_count, b, r, m, as_pointer<T>(z), as_pointer<T>(h),
                             as_pointer<T>(bandwidths), bandwidth, relative, as_pointer<T>(value),
                             as_pointer<T>(dz), as_pointer<T>(dh), as_pointer<T>(dbandwidth),
                             as_pointer<unsigned char>(mask)});
  const Plan<T> plan = build_plan<T>(shape, relative, dbandwidth != 0, tuning, scratch);
  launch_penalty(args, plan, device, as_pointer<void>(stream));
}

template <class T>
void bind_kernel(py::module_ module) {
  module.def("get_scratch_bytes", &get_scratch_bytes<T>, "shape"_a, "relative"_a, "gradients"_a,
             "tuning"_a);
  module.def("describe_plan", &describe_plan<T>, "shape"_a, "tuning"_a);
  // Releases the GIL, because a launch blocks when the GPU's queue is full.
  module.def("compute_penalty", &compute_penalty<T>, py::call_guard<py::gil_scoped_release>(),
             "shape"_a, "z"_a, "h"_a, "mask"_a, "bandwidths"_a, "bandwidth"_a, "relative"_a,
             "outputs"_a, "scratch"_a, "tuning"_a, "device"_a, "stream"_a);
}

}  // namespace

PYBIND11_MODULE(_lite_ext_cuda, module) {
  bind_kernel<float>(module.def_submodule("float32"));
  bind_kernel<double>(module.def_submodule("float64"));
  module.def("get_unsupported_reason", &get_unsupported_reason, "device"_a);
  module.def("get_architectures", &get_architectures);
  module.def("get_runtime_version", &get_runtime_version);
}

}  // namespace lite::cuda
