// Python bindings of the CPU kernels. Arrays are passed as addresses: the callers check
// them and keep them alive.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cstdint>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "cpu/kernels.h"
#include "cpu/openmp.h"

namespace py = pybind11;

namespace lite {
namespace {

using namespace py::literals;
using Address = std::uintptr_t;
using ReleaseGil = py::call_guard<py::gil_scoped_release>;

template <class T>
T* as_pointer(Address address) {
  return reinterpret_cast<T*>(address);
}

// The instruction sets that this processor supports, fastest first.
std::vector<std::pair<std::string, const Kernels*>> list_instruction_sets() {
#ifdef __aarch64__
  return {{"neon", &neon}};
#else
  std::vector<std::pair<std::string, const Kernels*>> sets;
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    sets.emplace_back("avx512", &avx512);
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    sets.emplace_back("avx2", &avx2);
  }
  sets.emplace_back("sse2", &sse2);
  return sets;
#endif
}

template <class T, auto Kernel>
void compute_penalty(const Kernels& kernels, Index member_count, Index b, Index r, Index m,
                     Address z, Address h, Address bandwidths, double bandwidth, bool relative,
                     Address value, Address dz, Address dh, Address dbandwidth, Address mask,
                     int threads) {
  (kernels.*Kernel)(
      {member_count, b, r, m, as_pointer<T>(z), as_pointer<T>(h), as_pointer<T>(bandwidths),
       bandwidth, relative, as_pointer<T>(value), as_pointer<T>(dz), as_pointer<T>(dh),
       as_pointer<T>(dbandwidth), as_pointer<unsigned char>(mask)},
      threads);
}

// How Python passes a field of type T: a pointer as its address, and an enumeration as an int.
template <class T>
using PythonType = std::conditional_t<std::is_pointer_v<T>, Address,
                                      std::conditional_t<std::is_enum_v<T>, int, T>>;

// Binds a struct whose constructor takes every field by keyword. `Field` and `names` must both
// follow the order of declaration.
template <class Struct, class... Field, class... Name>
void bind_struct(py::module_& module, const char* name, const Name&... names) {
  const auto construct = [](PythonType<Field>... field) { return Struct{Field(field)...}; };
  py::class_<Struct>(module, name).def(py::init(construct), py::kw_only(), names...);
}

// Binds a kernel, whose pointer parameters Python passes as addresses.
template <class... Parameter, class... Name>
void bind_kernel(py::class_<Kernels>& kernels, const char* name,
                 void (*Kernels::*kernel)(Parameter...), const Name&... names) {
  const auto call = [kernel](const Kernels& set, PythonType<Parameter>... argument) {
    (set.*kernel)(Parameter(argument)...);
  };
  kernels.def(name, call, ReleaseGil(), names...);
}

template <class Args, Objective<Args> Kernels::* Loss>
void run_steps(const Kernels& kernels, const Args& args, const MemberState& member, Index first,
               Index count, Address learning_rates, Address warm_up, float noise_variance,
               int threads) {
  const StepRange steps = {first, count, as_pointer<float>(learning_rates),
                           as_pointer<float>(warm_up), noise_variance};
  (kernels.*Loss).run_steps(args, member, steps, threads);
}

template <class Args, Objective<Args> Kernels::* Loss>
double compute_held_out_loss(const Kernels& kernels, const Args& args, Address weights,
                             Address rows, Index b, int threads) {
  const Batch batch = {1, b, as_pointer<float>(weights), 0, as_pointer<Index>(rows)};
  return (kernels.*Loss).compute_held_out_loss(args, batch, threads);
}

template <class T, auto Kernel>
void bind_penalty(py::class_<Kernels>& kernels, const char* name) {
  kernels.def(name, &compute_penalty<T, Kernel>, ReleaseGil(), "member_count"_a, "b"_a, "r"_a,
              "m"_a, "z"_a, "h"_a, "bandwidths"_a, "bandwidth"_a, "relative"_a, "value"_a, "dz"_a,
              "dh"_a, "dbandwidth"_a, "mask"_a, "threads"_a);
}

template <class Args, Objective<Args> Kernels::* Loss>
void bind_objective(py::class_<Kernels>& kernels) {
  kernels.def("run_steps", &run_steps<Args, Loss>, ReleaseGil(), "args"_a, "member"_a,
              py::kw_only(), "first"_a, "count"_a, "learning_rates"_a, "warm_up"_a,
              "noise_variance"_a, "threads"_a);
  kernels.def("compute_held_out_loss", &compute_held_out_loss<Args, Loss>, ReleaseGil(), "args"_a,
              py::kw_only(), "weights"_a, "rows"_a, "b"_a, "threads"_a);
}

}  // namespace
}  // namespace lite

PYBIND11_MODULE(_lite_ext_cpu, module) {
  using namespace lite;
  using Floats = const float*;
  using Doubles = const double*;
  using Indices = const Index*;
  using Columns = const std::int32_t*;
  bind_struct<DenseArgs, Index, Index, Indices, Activation, Floats, bool, Index, Indices, Columns,
              Index, Columns, Floats>(module, "DenseArgs", "stack_count"_a, "layer_count"_a,
                                      "widths"_a, "activation"_a, "x"_a = 0, "x_is_half"_a = false,
                                      "x_stride"_a = 0, "row_starts"_a = 0, "columns"_a = 0,
                                      "ramp_count"_a = 0, "ramp_columns"_a = 0, "knots"_a = 0);
  bind_struct<Batch, Index, Index, Floats, Index, Indices>(
      module, "Batch", "member_count"_a, "b"_a, "weights"_a, "weight_stride"_a, "rows"_a);
  bind_struct<EffectArgs, DenseArgs, DenseArgs, Floats, Indices, Floats, Floats, Link, float, float,
              float, float, float, float, bool>(module, "EffectArgs", "trunk"_a, "heads"_a, "y"_a,
                                                "arm"_a, "basis"_a, "weight"_a, "link"_a,
                                                "ceiling"_a, "offset"_a, "centre"_a, "unit"_a,
                                                "alpha"_a, "scale"_a, "penalty_in_held_out_loss"_a);
  bind_struct<SurrogateArgs, DenseArgs, DenseArgs, DenseArgs, Floats, Floats, const bool*,
              const bool*, Floats, float, float, float>(
      module, "SurrogateArgs", "trunk"_a, "decoder"_a, "head"_a, "secondary"_a, "targets"_a,
      "binary"_a, "count"_a, "offset"_a, "secondary_weight"_a, "max_log_rate"_a,
      "min_log_dispersion"_a);
  bind_struct<WeightPriors, float, float, Index, Index, float, Index, Index, Index, float, float>(
      module, "WeightPriors", "decay"_a, "lasso"_a, "group_count"_a, "group_size"_a, "tie"_a,
      "copy_count"_a, "copy_size"_a, "tied_size"_a, "concavity"_a, "norm_epsilon"_a);
  bind_struct<MemberState, Index, float*, float*, float*, float*, Indices, Index, Index, Index,
              double, double, double, float, WeightPriors>(
      module, "MemberState", "weight_count"_a, "weights"_a, "first_moment"_a, "second_moment"_a,
      "average"_a, "rows"_a, "row_count"_a, "batch_size"_a, "max_blocks"_a, "beta1"_a, "beta2"_a,
      "epsilon"_a, "averaging_rate"_a, "priors"_a);
  bind_struct<TreeArgs, Index, Index, Index, Indices, Floats, Indices, Indices, Floats>(
      module, "TreeArgs", "tree_count"_a, "split_count"_a, "output_count"_a, "columns"_a,
      "thresholds"_a, "left"_a, "right"_a, "leaves"_a);
  bind_struct<RampArgs, Index, Indices, Floats, Floats, Floats>(
      module, "RampArgs", "count"_a, "columns"_a, "low"_a, "high"_a, "origin"_a);
  bind_struct<TermArgs, RampArgs, RampArgs, Floats, Index>(module, "TermArgs", "first"_a,
                                                           "second"_a, "values"_a, "stride"_a);
  bind_struct<SamplerArgs, Index, Index, Index, Index, Index, Doubles, Doubles, Floats, Doubles,
              Doubles>(module, "SamplerArgs", "size"_a, "term_count"_a, "option_count"_a,
                       "slot_count"_a, "slab_count"_a, "grams"_a, "log_option"_a, "log_slot"_a,
                       "log_size"_a, "slab_variances"_a);
  bind_struct<ChainArgs, Index, Index, Index, Floats, Doubles, Index*, double*, double*>(
      module, "ChainArgs", "target"_a, "burn_in_count"_a, "sweep_count"_a, "uniforms"_a,
      "normals"_a, "options"_a, "means"_a, "draws"_a);
  py::class_<Kernels> kernels(module, "Kernels");
  bind_penalty<float, &Kernels::compute_penalty_f32>(kernels, "compute_penalty_f32");
  bind_penalty<double, &Kernels::compute_penalty_f64>(kernels, "compute_penalty_f64");
  bind_objective<EffectArgs, &Kernels::effect>(kernels);
  bind_objective<SurrogateArgs, &Kernels::surrogate>(kernels);
  bind_kernel(kernels, "forward_dense", &Kernels::forward_dense, "args"_a, "batch"_a, "y"_a,
              "threads"_a = 1);
  bind_kernel(kernels, "predict_trees", &Kernels::predict_trees, "args"_a, "x"_a, "row_count"_a,
              "column_count"_a, "scores"_a);
  bind_kernel(kernels, "compute_terms", &Kernels::compute_terms, "args"_a, "count"_a, "design"_a);
  bind_kernel(kernels, "multiply_terms", &Kernels::multiply_terms, "args"_a, "count"_a, "weights"_a,
              "vector_count"_a, "products"_a);
  bind_kernel(kernels, "run_chain", &Kernels::run_chain, "args"_a, "chain"_a);
  module.def("use_openmp_runtime_of", &openmp::use_runtime_of, "library"_a);
  module.def("list_instruction_sets", &list_instruction_sets, py::return_value_policy::reference);
}
