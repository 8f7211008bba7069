// The interface between the Python bindings and the kernels, which are compiled once per
// instruction set. Nothing here may define a function: the linker keeps one copy of an inline
// function, and that copy could hold instructions that the processor lacks.
#pragma once

#include <cstdint>

#include "penalty_args.h"

namespace lite {

using Index = std::int64_t;

// Applied after the last layer of a stack: identity, ELU, or ELU and L2 normalisation.
enum class Activation { kLinear, kElu, kUnit };

// `stack_count` parallel stacks of dense layers, and their common input matrix x.
struct DenseArgs {
  Index stack_count, layer_count;
  const Index* widths;  // (layer_count + 1), the input width first
  Activation activation;
  const float* x;                    // dense rows, or the values of a CSR matrix
  bool x_is_half;                    // a shared dense x may hold finite float16 values
  Index x_stride;                    // between members; 0 when they share x
  const Index* row_starts;           // of the CSR matrix; null when x is dense
  const std::int32_t* columns;       // of the CSR matrix
  Index ramp_count;                  // inputs that are ramp functions of a dense x
  const std::int32_t* ramp_columns;  // (ramp_count): the column of x that each reads
  const float* knots;                // (4, ramp_count) for (clamp(x, low, high) - centre) * slope,
                                     // all finite and with low <= high
};

// Each member runs its own weights on its own b rows.
struct Batch {
  Index member_count, b;
  const float* weights;  // per stack and layer, (inputs + 1, outputs) with the bias last
  Index weight_stride;   // between members
  const Index* rows;     // (members, b): row indices into x; null for the first b rows
};

// lite_ext/nn/effect_network.py defines this loss.
enum class Link { kIdentity, kGrowth, kLogistic };
struct EffectArgs {
  DenseArgs trunk, heads;
  const float* y;
  const Index* arm;     // (n); null if there is a basis
  const float* basis;   // (n, heads.stacks); null if there are arms
  const float* weight;  // (n); null for equal weights
  Link link;
  float ceiling, offset, centre, unit;  // of the link
  float alpha, scale;                   // of the Laplacian penalty
  bool penalty_in_held_out_loss;
};

// lite_ext/nn/surrogate_network.py defines this loss. There are q secondary outcomes.
struct SurrogateArgs {
  DenseArgs trunk, decoder, head;
  const float* secondary;      // (n, q)
  const float* targets;        // (n, q + 1)
  const bool *binary, *count;  // (q + 1)
  const float* offset;         // (q + 1)
  float secondary_weight, max_log_rate, min_log_dispersion;
};

// lite_ext/nn/optimizer.py defines these priors, and the update.
struct WeightPriors {
  float decay, lasso;
  Index group_count, group_size;
  float tie;
  Index copy_count, copy_size, tied_size;
  float concavity, norm_epsilon;
};

// One member's optimizer state and training settings.
struct MemberState {
  Index weight_count;
  float *weights, *first_moment, *second_moment, *average;  // (weight_count)
  const Index* rows;                                        // training row indices, read cyclically
  Index row_count, batch_size;
  Index max_blocks;  // upper bound on the row blocks per batch, which threads process in parallel
  double beta1, beta2, epsilon;
  float averaging_rate;
  WeightPriors priors;
};

// The steps first, ..., first + count - 1.
struct StepRange {
  Index first, count;
  const float *learning_rates, *warm_up;  // (count)
  float noise_variance;                   // multiplies the priors and the penalty
};

// lite_ext/inference/trees.py defines these arrays.
struct TreeArgs {
  Index tree_count, split_count, output_count;
  const Index* columns;       // (trees, splits)
  const float* thresholds;    // (trees, splits)
  const Index *left, *right;  // (trees, splits)
  const float* leaves;        // (trees, splits + 1)
};

// lite_ext/inference/ramps.py defines these ramps and terms.
struct RampArgs {
  Index count;
  const Index* columns;
  const float *low, *high, *origin;
};
struct TermArgs {
  RampArgs first, second;
  const float* values;  // (columns, observations)
  Index stride;         // between columns
};

// lite_ext/inference/effect_stage/sampler.py defines this model.
struct SamplerArgs {
  Index size, term_count, option_count, slot_count, slab_count;
  const double* grams;           // (options, size, size): of the terms, then the targets
  const double* log_option;      // (options)
  const float* log_slot;         // (slabs, terms)
  const double* log_size;        // (slots + 1)
  const double* slab_variances;  // (slabs)
};
struct ChainArgs {
  Index target, burn_in_count, sweep_count;
  const float* uniforms;  // (burn_in_count + sweep_count, slots + 1)
  const double* normals;  // (sweep_count, slots)
  Index* options;         // (sweep_count)
  double *means, *draws;  // (sweep_count, size)
};

template <class Args>
struct Objective {
  void (*run_steps)(const Args&, const MemberState&, const StepRange&, int threads);
  double (*compute_held_out_loss)(const Args&, const Batch&, int threads);  // of one member
};

struct Kernels {
  void (*compute_penalty_f32)(const PenaltyArgs<float>&, int threads);
  void (*compute_penalty_f64)(const PenaltyArgs<double>&, int threads);
  void (*forward_dense)(const DenseArgs&, const Batch&, float* y, int threads);
  Objective<EffectArgs> effect;
  Objective<SurrogateArgs> surrogate;
  void (*predict_trees)(const TreeArgs&, const float* x, Index rows, Index columns, double* scores);
  void (*compute_terms)(const TermArgs&, Index count, float* design);
  void (*multiply_terms)(const TermArgs&, Index count, const float* weights, Index vector_count,
                         float* products);
  void (*run_chain)(const SamplerArgs&, const ChainArgs&);
};

extern const Kernels sse2, avx2, avx512, neon;

}  // namespace lite
