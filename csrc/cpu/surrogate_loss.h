// The surrogate encoder's loss for one member, and its gradient:
//
//   phi = trunk(x),   outputs = (decoder(phi), head(phi, S)), one for each of S and Y,
//   loss = mean over rows of sum_k lambda_k (deviance_k / dispersion_k + log dispersion_k) / 2
//
// A missing outcome adds nothing. lambda_k is 1 for Y, and also for S in the held-out loss. The
// member's last weights are the log dispersions; those of binary outcomes are fixed at 0.
#pragma once

#include "cpu/dense.h"

namespace lite {
namespace {

class SurrogateLoss {
 public:
  SurrogateLoss(const SurrogateArgs& args, const LossConfig& config)
      : args_(args),
        trunk_(args.trunk, config),
        decoder_(args.decoder, config),
        head_(args.head, config),
        r_(trunk_.output_count()),
        q_(decoder_.output_count()),
        phi_(config.max_rows * r_),
        head_input_(config.max_rows * (r_ + q_)),
        decoder_output_(config.max_rows * q_),
        head_output_(config.max_rows) {
    decoder_.set_input(phi_ + 0);
    head_.set_input(head_input_ + 0);
  }

  double evaluate(const float* weights, const Index* rows, Index b) {
    return compute_loss(weights, rows, b, 1, nullptr);
  }
  void compute_gradient(const float* weights, const Index* rows, Index b, float, float* out) {
    compute_loss(weights, rows, b, args_.secondary_weight, out);
  }

 private:
  // Returns the loss, and overwrites `gradient` unless it is null. Each activation is overwritten
  // with its gradient.
  double compute_loss(const float* weights, const Index* rows, Index b, float lambda,
                      float* gradient) {
    const Index decoder = trunk_.weight_count(), head = decoder + decoder_.weight_count();
    const Index dispersions = head + head_.weight_count();
    trunk_.forward(weights, rows, b, phi_ + 0);
    for (Index i = 0; i < b; ++i) {
      copy(phi_ + i * r_, r_, head_input_ + i * (r_ + q_));
      copy(args_.secondary + rows[i] * q_, q_, head_input_ + (i * (r_ + q_) + r_));
    }
    decoder_.forward(weights + decoder, nullptr, b, decoder_output_ + 0);
    head_.forward(weights + head, nullptr, b, head_output_ + 0);

    double loss = 0;
    for (Index k = 0; k <= q_; ++k) {
      const MatrixView<float> outputs = k < q_ ? MatrixView<float>{decoder_output_ + k, q_}
                                               : MatrixView<float>{head_output_ + 0, 1};
      const float scale = (k < q_ ? lambda : 1) / b;
      const float log_dispersion =
          args_.binary[k] ? 0 : max(args_.min_log_dispersion, weights[dispersions + k]);
      const float precision = __builtin_expf(-log_dispersion);
      float deviance = 0, observed_count = 0;
      for (Index i = 0; i < b; ++i) {
        const float y = args_.targets[rows[i] * (q_ + 1) + k];
        float error = 0;
        if (y == y) {
          deviance += compute_deviance(k, *outputs[i], y, error);
          observed_count += 1;
        }
        *outputs[i] = scale * precision * error;
      }
      loss += scale * (deviance * precision + observed_count * log_dispersion) / 2;
      if (!gradient) continue;
      gradient[dispersions + k] =
          args_.binary[k] ? 0 : scale * (observed_count - deviance * precision) / 2;
    }
    if (!gradient) return loss;

    decoder_.backward(decoder_output_ + 0, gradient + decoder, phi_ + 0);
    head_.backward(head_output_ + 0, gradient + head, head_input_ + 0);
    for (Index i = 0; i < b; ++i) {
      for (Index j = 0; j < r_; ++j) phi_[i * r_ + j] += head_input_[i * (r_ + q_) + j];
    }
    trunk_.backward(phi_ + 0, gradient, nullptr);
    return loss;
  }

  // Also writes mean - y, which is half the deviance's derivative in `output`, to `error`.
  float compute_deviance(Index k, float output, float y, float& error) const {
    if (args_.binary[k]) {
      const float logit = output + args_.offset[k], odds = __builtin_expf(-__builtin_fabsf(logit));
      error = (logit > 0 ? 1 : odds) / (1 + odds) - y;
      return 2 * (max(0.f, logit) + __builtin_logf(1 + odds) - y * logit);
    }
    if (args_.count[k]) {
      const float rate = __builtin_expf(min(args_.max_log_rate, output));
      error = rate - y;
      return 2 * (y > 0 ? y * (__builtin_logf(y) - output - 1) + rate : rate);
    }
    error = output - y;
    return error * error;
  }

  const SurrogateArgs args_;
  DensePass trunk_, decoder_, head_;
  const Index r_, q_;
  const Buffer<float> phi_, head_input_, decoder_output_, head_output_;
};

}  // namespace
}  // namespace lite
