// One chain of the collapsed Gibbs sampler that lite_ext/inference/effect_stage/sampler.py defines.
#pragma once

#include <initializer_list>

#include "cpu/runtime.h"

namespace lite {
namespace {

class GibbsChain {
 public:
  GibbsChain(const SamplerArgs& args, Index target)
      : args_(args),
        target_(target),
        stride_(round_up<float>(args.term_count)),
        terms_(args.slot_count),
        occupied_(args.slot_count),
        variances_(args.slot_count),
        factor_(args.slot_count * args.slot_count),
        whitened_target_(args.slot_count),
        whitened_((args.slot_count + 2) * args.term_count + args.option_count),
        diagonals_(args.option_count * args.term_count),
        weights_(max(args.slab_count * stride_ + 1, args.option_count)),
        precisions_(args.slab_count * stride_) {
    fill(terms_ + 0, args.slot_count, kEmpty);
    for (Index k = 0; k < args.option_count; ++k) {
      for (Index j = 0; j < args.term_count; ++j) {
        diagonals_[k * args.term_count + j] = get_row(k, j)[j];
      }
    }
  }

  // Resamples one slot from all terms and slabs, with the other slots integrated out.
  void draw_slot(Index slot, float uniform) {
    terms_[slot] = kEmpty;
    factorize(option_);
    const Index n = args_.term_count, size = args_.slab_count * stride_;
    double *const norms = whitened_ + args_.slot_count * n, *const products = norms + n;
    copy(diagonals_ + option_ * n, n, norms);
    copy(get_row(option_, target_), n, products);
    for (Index i = 0; i < model_size_; ++i) {
      double* const row = whitened_ + i * n;
      copy(get_row(option_, terms_[occupied_[i]]), n, row);
      for (Index k = 0; k < i; ++k) {
        const double *earlier = whitened_ + k * n, coefficient = get_factor(i, k);
        for (Index j = 0; j < n; ++j) row[j] -= coefficient * earlier[j];
      }
      const double inverse = 1 / get_factor(i, i), along_target = whitened_target_[i];
      for (Index j = 0; j < n; ++j) {
        const double value = row[j] *= inverse;
        norms[j] -= value * value;
        products[j] -= value * along_target;
      }
    }

    // A choice's weight is exp(logit) / sqrt(precision), where the precision is relative.
    const float empty_logit = args_.log_size[model_size_] - args_.log_size[model_size_ + 1];
    for (Index slab = 0; slab < args_.slab_count; ++slab) {
      const float variance = args_.slab_variances[slab], *log_prior = args_.log_slot + slab * n;
      float *const logits = weights_ + slab * stride_, *const relative =
                                                           precisions_ + slab * stride_;
      for (Index j = 0; j < n; ++j) {
        const float product = products[j];
        relative[j] = 1 + variance * max(float(norms[j]), 0.f);
        logits[j] = log_prior[j] + product * product * variance / (2 * relative[j]);
      }
      fill(logits + n, stride_ - n, -__builtin_inff());
      fill(relative + n, stride_ - n, 1.f);
    }
    Vec<float> maxima = splat(empty_logit);
    for (Index j = 0; j < size; j += kLanes<float>) maxima = max(maxima, load(weights_ + j));
    float largest = empty_logit;
    for (int lane = 0; lane < kLanes<float>; ++lane) largest = max(largest, maxima[lane]);
    for (Index j = 0; j < size; j += kLanes<float>) {
      store(weights_ + j, exp<float>(load(weights_ + j) - largest) / sqrt(load(precisions_ + j)));
    }
    weights_[size] = __builtin_expf(empty_logit - largest);
    if (const Index choice = draw_index(size + 1, uniform); choice < size) {
      terms_[slot] = min(choice % stride_, n - 1);
      variances_[slot] = args_.slab_variances[choice / stride_];
    }
  }

  // Resamples the diffuse component's prior variance.
  void draw_option(float uniform) {
    double* const logits = whitened_ + 0;
    double largest = -__builtin_inf();
    for (Index k = 0; k < args_.option_count; ++k) {
      factorize(k);
      double logit = args_.log_option[k] - get_row(k, target_)[target_] / 2;
      for (Index i = 0; i < model_size_; ++i) {
        logit += whitened_target_[i] * whitened_target_[i] / 2 - __builtin_log(get_factor(i, i));
      }
      largest = max(largest, logits[k] = logit);
    }
    for (Index k = 0; k < args_.option_count; ++k) weights_[k] = __builtin_exp(logits[k] - largest);
    option_ = draw_index(args_.option_count, uniform);
  }

  // Writes the target less the sparse component, as weights on the Gram matrix's columns: for the
  // coefficients' mean, and for a draw with the standard normal `noise` of each slot.
  Index record_state(const double* noise, double* mean, double* draw) {
    factorize(option_);
    for (double* residual : {mean, draw}) {
      fill(residual, args_.size, 0.);
      residual[target_] = 1;
      double* const coefficients = whitened_ + 0;
      for (Index i = model_size_ - 1; i >= 0; --i) {
        double value = whitened_target_[i] + (residual == draw ? noise[occupied_[i]] : 0);
        for (Index k = i + 1; k < model_size_; ++k) value -= get_factor(k, i) * coefficients[k];
        residual[terms_[occupied_[i]]] -= coefficients[i] = value / get_factor(i, i);
      }
    }
    return option_;
  }

 private:
  static constexpr Index kEmpty = -1;

  // The Cholesky factor of the occupied slots' posterior precision, and the target solved by it.
  void factorize(Index option) {
    model_size_ = 0;
    for (Index slot = 0; slot < args_.slot_count; ++slot) {
      if (terms_[slot] != kEmpty) occupied_[model_size_++] = slot;
    }
    for (Index i = 0; i < model_size_; ++i) {
      const double* row = get_row(option, terms_[occupied_[i]]);
      const double prior_precision = 1 / variances_[occupied_[i]];
      double along_target = row[target_];
      for (Index j = 0; j <= i; ++j) {
        double value = row[terms_[occupied_[j]]];
        for (Index k = 0; k < j; ++k) value -= get_factor(i, k) * get_factor(j, k);
        get_factor(i, j) =
            j < i ? value / get_factor(j, j) : __builtin_sqrt(max(value, 0.) + prior_precision);
        if (j < i) along_target -= get_factor(i, j) * whitened_target_[j];
      }
      whitened_target_[i] = along_target / get_factor(i, i);
    }
  }

  // Inverts the cumulative sum of the first `count` weights, skipping whole vectors.
  Index draw_index(Index count, float uniform) const {
    Vec<float> totals{};
    for (Index j = 0; j < count; j += kLanes<float>) totals += load_first(weights_ + j, count - j);
    double remaining = double(uniform) * sum_lanes(totals);
    Index index = 0;
    for (; index + kLanes<float> < count; index += kLanes<float>) {
      const float sum = sum_lanes(load(weights_ + index));
      if (remaining < sum) break;
      remaining -= sum;
    }
    while (index + 1 < count && (remaining -= weights_[index]) >= 0) ++index;
    return index;
  }

  const double* get_row(Index option, Index row) const {
    return args_.grams + (option * args_.size + row) * args_.size;
  }
  double& get_factor(Index i, Index j) const { return factor_[i * args_.slot_count + j]; }

  const SamplerArgs args_;
  const Index target_, stride_;
  Index option_ = 0, model_size_ = 0;
  const Buffer<Index> terms_, occupied_;
  const Buffer<double> variances_, factor_, whitened_target_, whitened_, diagonals_;
  const Buffer<float> weights_, precisions_;
};

inline void run_chain(const SamplerArgs& args, const ChainArgs& chain) {
  [[maybe_unused]] const FlushSubnormals flush;
  GibbsChain state(args, chain.target);
  const float* uniform = chain.uniforms;
  for (Index sweep = -chain.burn_in_count; sweep < chain.sweep_count; ++sweep) {
    for (Index slot = 0; slot < args.slot_count; ++slot) state.draw_slot(slot, *uniform++);
    state.draw_option(*uniform++);
    if (sweep < 0) continue;
    chain.options[sweep] =
        state.record_state(chain.normals + sweep * args.slot_count, chain.means + sweep * args.size,
                           chain.draws + sweep * args.size);
  }
}

}  // namespace
}  // namespace lite
