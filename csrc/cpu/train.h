// A block of training steps for one member, in float32: the loss's gradient, the priors on the
// weights, Adam, and the moving average of the weights.
//
// A Loss is constructed from its arguments and a LossConfig, and has
//   void compute_gradient(weights, rows, b, noise_variance, out)   which overwrites `out`, and
//   double evaluate(weights, rows, b)                              the held-out loss.
// Step s reads batch_size of the member's rows cyclically, from index s * batch_size.
#pragma once

#include "cpu/dense.h"
#include "cpu/runtime.h"

namespace lite {
namespace {

inline void add_group_lasso(const WeightPriors priors, const float* weights, float* gradient) {
  const Index width = priors.group_size;
  for (Index group = 0; group < priors.group_count; ++group, weights += width, gradient += width) {
    Vec<float> squares{};
    for (Index j = 0; j < width; j += kStep) {
      const Vec<float> w = load_first(weights + j, width - j);
      squares += w * w;
    }
    const float norm = __builtin_sqrtf(sum_lanes(squares)) + priors.norm_epsilon;
    const float factor = priors.lasso / (norm * (1 + priors.concavity * norm));
    for (Index j = 0; j < width; j += kStep) {
      const Index n = width - j;
      store_first(gradient + j, n,
                  load_first(gradient + j, n) + factor * load_first(weights + j, n));
    }
  }
}

inline void add_tie_prior(const WeightPriors priors, Index size, const float* weights,
                          float* gradient) {
  const Index first = size - priors.copy_count * priors.copy_size;
  for (Index j = 0; j < priors.tied_size; j += kStep) {
    const Index n = priors.tied_size - j;
    Vec<float> mean{};
    for (Index index = first + j; index < size; index += priors.copy_size) {
      mean += load_first(weights + index, n);
    }
    mean *= 1.f / priors.copy_count;
    for (Index index = first + j; index < size; index += priors.copy_size) {
      const Vec<float> prior_gradient = priors.tie * (load_first(weights + index, n) - mean);
      store_first(gradient + index, n, load_first(gradient + index, n) + prior_gradient);
    }
  }
}

// Updates the weights in [begin, end) for step number `count`, from 1. `member` is passed by value
// so that the stores cannot alias it.
inline void apply_adam(const MemberState member, const float* gradient, Index count,
                       float learning_rate, float decay, Index begin, Index end) {
  const double bias_correction = __builtin_sqrt(1 - __builtin_pow(member.beta2, count));
  const float step_size =
      learning_rate * bias_correction / (1 - __builtin_pow(member.beta1, count));
  const float epsilon = member.epsilon * bias_correction;
  const float first_rate = 1 - member.beta1, second_rate = 1 - member.beta2;
  for (Index index = begin; index < end; index += kStep) {
    const Index n = end - index;
    const auto update_mean = [=](float* mean, Vec<float> value, float fraction) {
      const Vec<float> old = load_first(mean + index, n), updated = old + fraction * (value - old);
      store_first(mean + index, n, updated);
      return updated;
    };
    Vec<float> w = load_first(member.weights + index, n);
    const Vec<float> g = load_first(gradient + index, n) + decay * w;
    const Vec<float> first = update_mean(member.first_moment, g, first_rate);
    const Vec<float> second = update_mean(member.second_moment, g * g, second_rate);
    w -= step_size * first / (sqrt(second) + epsilon);
    store_first(member.weights + index, n, w);
    update_mean(member.average, w, member.averaging_rate);
  }
}

template <class Loss, class Args>
void run_steps(const Args& args, const MemberState& member, const StepRange& steps, int threads) {
  [[maybe_unused]] const FlushSubnormals flush;
  const Index b = member.batch_size;
  Loss loss(args, {b, member.max_blocks, threads});
  const Buffer<Index> rows(b);
  const Buffer<float> gradient(member.weight_count);
  Index row_index = steps.first * b % member.row_count;
  for (Index step = 0; step < steps.count; ++step) {
    for (Index i = 0; i < b; ++i) {
      rows[i] = member.rows[row_index];
      if (++row_index == member.row_count) row_index = 0;
    }
    loss.compute_gradient(member.weights, rows + 0, b, steps.noise_variance, gradient + 0);

    WeightPriors priors = member.priors;
    priors.decay *= steps.warm_up[step] * steps.noise_variance;
    priors.lasso *= steps.warm_up[step] * __builtin_sqrtf(steps.noise_variance);
    priors.tie *= steps.noise_variance;
    if (priors.lasso > 0) add_group_lasso(priors, member.weights, gradient + 0);
    if (priors.tie > 0) add_tie_prior(priors, member.weight_count, member.weights, gradient + 0);
    parallel_for(ceil_div(member.weight_count, kWeightsPerTask), threads, [&](Index task, int) {
      apply_adam(member, gradient + 0, steps.first + step + 1, steps.learning_rates[step],
                 priors.decay, task * kWeightsPerTask,
                 min(member.weight_count, (task + 1) * kWeightsPerTask));
    });
  }
}

template <class Loss, class Args>
double compute_held_out_loss(const Args& args, const Batch& batch, int threads) {
  [[maybe_unused]] const FlushSubnormals flush;
  return Loss(args, {batch.b, 0, threads}).evaluate(batch.weights, batch.rows, batch.b);
}

}  // namespace
}  // namespace lite
