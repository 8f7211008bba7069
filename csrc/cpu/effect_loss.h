// LITE's loss for one member, and its gradient:
//
//   z = trunk(x),   h_k = link(head_k(z)),
//   loss = mean of weight * (basis(t) . h - y)^2  +  alpha * noise * penalty(z, h)
//
// With arms, the basis is one-hot. Unless the penalty needs all heads, the batch is then sorted by
// arm and each head runs only on its own rows, so a step costs the same for any number of arms.
#pragma once

#include "cpu/dense.h"
#include "cpu/penalty.h"

namespace lite {
namespace {

class EffectLoss {
 public:
  EffectLoss(const EffectArgs& args, const LossConfig& config)
      : args_(args),
        threads_(config.threads),
        is_penalised_(args.alpha > 0 && (config.max_blocks || args.penalty_in_held_out_loss)),
        group_count_(args.arm && !is_penalised_ ? args.heads.stack_count : 1),
        m_(args.heads.stack_count / group_count_),
        trunk_(args.trunk, config),
        heads_(with_stacks(args.heads, m_), config),
        r_(trunk_.output_count()),
        rows_(config.max_rows),
        group_ends_(group_count_),
        z_(config.max_rows * r_),
        dz_(config.max_blocks ? config.max_rows * r_ : 0),
        penalty_dz_(is_penalised_ ? config.max_rows * r_ : 0),
        outputs_(config.max_rows * heads_.output_count()),
        h_(config.max_rows * m_),
        dlink_(config.max_rows * m_),
        dh_(config.max_rows * m_) {}

  double evaluate(const float* weights, const Index* rows, Index b) {
    return compute_loss(weights, rows, b, args_.alpha, nullptr);
  }
  void compute_gradient(const float* weights, const Index* rows, Index b, float noise_variance,
                        float* out) {
    compute_loss(weights, rows, b, args_.alpha * noise_variance, out);
  }

 private:
  static DenseArgs with_stacks(DenseArgs args, Index stack_count) {
    args.stack_count = stack_count;
    return args;
  }

  // Returns the loss, and overwrites `gradient` unless it is null.
  double compute_loss(const float* weights, const Index* rows, Index b, float alpha,
                      float* gradient) {
    sort_into_groups(rows, b);
    trunk_.forward(weights, rows_ + 0, b, z_ + 0);
    double loss = 0;
    for (Index group = 0, first = 0; group < group_count_; first = group_ends_[group++]) {
      const Index n = group_ends_[group] - first,
                  offset = trunk_.weight_count() + group * heads_.weight_count();
      if (n == 0) {
        if (gradient) fill(gradient + offset, heads_.weight_count(), 0.f);
        continue;
      }
      heads_.set_input(z_ + first * r_);
      heads_.forward(weights + offset, nullptr, n, outputs_ + 0);
      apply_link(n * m_);
      if (is_penalised_) {
        loss += alpha * evaluate_penalty(b, gradient);
        for (Index k = 0; gradient && k < n * m_; ++k) dh_[k] *= alpha;
      } else {
        fill(dh_ + 0, n * m_, 0.f);
      }
      loss += add_squared_errors(rows_ + first, n, 1.f / b);
      if (!gradient) continue;
      backward_link(n * m_);
      heads_.backward(outputs_ + 0, gradient + offset, dz_ + first * r_);
    }
    if (!gradient) return loss;
    for (Index k = 0; is_penalised_ && k < b * r_; ++k) dz_[k] += alpha * penalty_dz_[k];
    trunk_.backward(dz_ + 0, gradient, nullptr);
    return loss;
  }

  // A stable counting sort, which leaves the end of each group in group_ends_.
  void sort_into_groups(const Index* rows, Index b) {
    if (group_count_ == 1) {
      group_ends_[0] = b;
      return copy(rows, b, rows_ + 0);
    }
    fill<Index>(group_ends_ + 0, group_count_, 0);
    for (Index i = 0; i < b; ++i) ++group_ends_[args_.arm[rows[i]]];
    for (Index group = 0, start = 0; group < group_count_; ++group) {
      const Index count = group_ends_[group];
      group_ends_[group] = start;
      start += count;
    }
    for (Index i = 0; i < b; ++i) rows_[group_ends_[args_.arm[rows[i]]]++] = rows[i];
  }

  void apply_link(Index n) {
    for (Index k = 0; k < n; ++k) {
      if (args_.link == Link::kGrowth) {
        dlink_[k] = __builtin_expf(min(args_.ceiling, outputs_[2 * k + 1]));
        h_[k] = outputs_[2 * k] + dlink_[k] - 1;
      } else if (args_.link == Link::kLogistic) {
        const float p = 1 / (1 + __builtin_expf(-2 * outputs_[k] - args_.offset));
        dlink_[k] = 2 * p * (1 - p) / args_.unit;
        h_[k] = (p - args_.centre) / args_.unit;
      } else {
        dlink_[k] = 1;
        h_[k] = outputs_[k];
      }
    }
  }

  // Overwrites the outputs with their gradient.
  void backward_link(Index n) {
    for (Index k = 0; k < n; ++k) {
      if (args_.link == Link::kGrowth) {
        outputs_[2 * k] = dh_[k];
        outputs_[2 * k + 1] = dh_[k] * dlink_[k];
      } else {
        outputs_[k] = dh_[k] * dlink_[k];
      }
    }
  }

  // Returns the penalty. Its gradients overwrite dh_ and penalty_dz_.
  float evaluate_penalty(Index b, bool gradients) {
    float value, dscale;
    compute_penalty<float>({1, b, r_, m_, z_ + 0, h_ + 0, nullptr, args_.scale, true, &value,
                            penalty_dz_ + 0, dh_ + 0, gradients ? &dscale : nullptr},
                           threads_);
    return value;
  }

  // Returns `scale` times the weighted squared errors of `rows`, and adds the gradient to dh_.
  double add_squared_errors(const Index* rows, Index n, float scale) {
    double sum = 0;
    for (Index i = 0; i < n; ++i) {
      const Index row = rows[i];
      const float weight = args_.weight ? scale * args_.weight[row] : scale;
      float error = -args_.y[row];
      if (args_.arm) {
        const Index index = i * m_ + (m_ > 1 ? args_.arm[row] : 0);
        error += h_[index];
        dh_[index] += 2 * weight * error;
      } else {
        const float* basis = args_.basis + row * m_;
        for (Index k = 0; k < m_; ++k) error += basis[k] * h_[i * m_ + k];
        for (Index k = 0; k < m_; ++k) dh_[i * m_ + k] += 2 * weight * error * basis[k];
      }
      sum += weight * error * error;
    }
    return sum;
  }

  const EffectArgs args_;
  const int threads_;
  const bool is_penalised_;
  const Index group_count_, m_;  // Each group of rows goes through its own m heads.
  DensePass trunk_, heads_;
  const Index r_;
  const Buffer<Index> rows_, group_ends_;
  const Buffer<float> z_, dz_, penalty_dz_;       // (b, r)
  const Buffer<float> outputs_, h_, dlink_, dh_;  // of the current group
};

}  // namespace
}  // namespace lite
