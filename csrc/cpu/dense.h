// Stacks of dense ELU layers over members, forward and backward, in float32.
//
// A task runs one block of one member's rows through every layer, so that the activations stay in
// its core's cache. Activations are row-major and zero-padded to whole vectors. The tape holds, for
// each task, the gathered input, every layer's output, and the norms that Activation::kUnit divided
// by. ELU's derivative follows from its output a: min(a, 0) + 1.
//
// In training, a batch is partitioned into at most `max_blocks` blocks. The partition depends only
// on the shapes and the blocks' weight gradients are added in order, so results are bitwise
// identical for any thread count.
#pragma once

#include "cpu/matrix.h"
#include "cpu/ramp_inputs.h"
#include "cpu/runtime.h"

namespace lite {
namespace {

// Rows per task. More amortise packing the weights; fewer keep the activations in the cache.
constexpr Index kBlockRows = 128;
// For elementwise loops over the weights: a smaller network is updated by one thread.
constexpr Index kWeightsPerTask = 1 << 15;
constexpr float kMinNorm = 1e-12f;  // as in torch.nn.functional.normalize
constexpr int kStep = kLanes<float>;

inline Index count_stack_weights(const DenseArgs& args) {
  Index count = 0;
  for (Index layer = 0; layer < args.layer_count; ++layer) {
    count += (args.widths[layer] + 1) * args.widths[layer + 1];
  }
  return count;
}

// The inputs of `layer` that are not ramps.
inline Index count_plain_inputs(const DenseArgs& args, Index layer) {
  return args.widths[layer] - (layer == 0 ? args.ramp_count : 0);
}

// Buffer sizes for b rows partitioned into `block_count` blocks.
struct DenseLayout {
  Index block_count, block_rows;  // per member
  Index stack_weights;            // weights in one stack
  Index input_tape;               // tape values of a block's input
  Index stack_tape;               // tape values of each of its stacks
  Index block_tape;
  Index max_width = 0;    // padded width
  Index max_weights = 0;  // padded weights of a dense layer

  DenseLayout(const DenseArgs& args, Index b, Index block_count)
      : block_count(block_count),
        block_rows(ceil_div(b, block_count)),
        stack_weights(count_stack_weights(args)) {
    input_tape = args.row_starts ? 0 : block_rows * round_up<float>(count_plain_inputs(args, 0));
    input_tape += RampInputs::count_tape(args, block_rows);
    stack_tape = round_up<float>(block_rows);
    for (Index layer = 0; layer < args.layer_count; ++layer) {
      const Index in = args.widths[layer], out = round_up<float>(args.widths[layer + 1]);
      stack_tape += block_rows * out;
      max_width = max(max_width, out);
      if (layer > 0 || !args.row_starts)
        max_weights = max(max_weights, round_up<float>(in + 1) * out);
    }
    block_tape = input_tape + args.stack_count * stack_tape;
  }
};

// One task: a block of one member's rows.
class DenseBlock {
 public:
  // `packed` must hold layout.max_weights values.
  DenseBlock(const DenseArgs& args, const Batch& batch, const DenseLayout& layout, Index task,
             float* tape, float* packed)
      : args_(args),
        batch_(batch),
        layout_(layout),
        member_(task / layout.block_count),
        first_(task % layout.block_count * layout.block_rows),
        row_count_(min(layout.block_rows, batch.b - first_)),
        output_count_(args.widths[args.layer_count]),
        tape_(tape),
        packed_(packed) {}

  // `outputs` is (members, b, stacks * outputs).
  void forward(float* outputs) const {
    if (!args_.row_starts) gather_input();
    for (Index stack = 0; stack < args_.stack_count; ++stack) {
      const float* weights = get_weights(stack);
      float* const norms = get_tape(stack);
      MatrixView<float> in = input(), out = {norms + round_up<float>(layout_.block_rows), 0};
      for (Index layer = 0; layer < args_.layer_count; ++layer) {
        const Index n_in = args_.widths[layer], n_out = args_.widths[layer + 1];
        out = {out[layout_.block_rows], round_up<float>(n_out)};
        if (is_sparse(layer)) {
          apply_sparse_layer(weights, n_in, n_out, out);
        } else {
          const MatrixView<float> w = {packed_, out.stride};
          const Index n_plain = count_plain_inputs(args_, layer);
          pad_rows<float>({weights, n_out}, n_plain, n_out, w);
          pad_row(weights + n_in * n_out, n_out, w[n_plain]);
          Product<float>{row_count_, n_plain, out.stride, as_strided(in), w, out, {w[n_plain], 0}}
              .run();
          if (layer == 0) get_ramps().add_outputs({weights + n_plain * n_out, n_out}, out);
        }
        if (has_elu(layer)) {
          for (float *a = out[0], *end = out[row_count_]; a < end; a += kStep)
            store(a, elu(load(a)));
        }
        weights += (n_in + 1) * n_out;
        in = out;
      }
      const MatrixView<float> y = {outputs + get_output_offset(stack, 0),
                                   args_.stack_count * output_count_};
      if (args_.activation != Activation::kUnit) {
        unpad_rows<float>(out, row_count_, output_count_, y);
        continue;
      }
      for (Index i = 0; i < row_count_; ++i) {
        norms[i] = max(kMinNorm, __builtin_sqrtf(dot(out[i], out[i])));
        const float inverse_norm = 1 / norms[i];
        for (Index j = 0; j < output_count_; j += kStep) {
          store_first(y[i] + j, output_count_ - j, load(out[i] + j) * inverse_norm);
        }
      }
    }
  }

  // `dweights` receives this block's partial sum. `deltas` must hold two blocks of the widest layer
  // and, unless `dinputs` is null, one block of the input, which must then have no ramps.
  void backward(const float* dy, float* dweights, float* dinputs, float* deltas) const {
    const Index delta_size = layout_.block_rows * layout_.max_width;
    const MatrixView<float> dx = {deltas + 2 * delta_size, input().stride};
    for (Index stack = 0; stack < args_.stack_count; ++stack) {
      const Index out_stride = round_up<float>(output_count_);
      MatrixView<float> out = {get_tape(stack + 1) - layout_.block_rows * out_stride, out_stride};
      MatrixView<float> delta = {deltas, out_stride};
      pad_rows<float>({dy + get_output_offset(stack, 0), args_.stack_count * output_count_},
                      row_count_, output_count_, delta);
      for (Index i = 0; args_.activation == Activation::kUnit && i < row_count_; ++i)
        backward_normalise(out[i], get_tape(stack)[i], delta[i]);
      Index offset = layout_.stack_weights;
      for (Index layer = args_.layer_count - 1; layer >= 0; --layer) {
        const Index n_in = args_.widths[layer], n_out = args_.widths[layer + 1];
        const Index in_stride = round_up<float>(n_in);
        offset -= (n_in + 1) * n_out;
        const MatrixView<float> dw = {dweights + stack * layout_.stack_weights + offset, n_out};
        backward_elu_and_bias(has_elu(layer), out, delta, n_out, dw[n_in]);
        if (is_sparse(layer)) {
          compute_sparse_gradient(delta, n_in, n_out, dw);
          break;
        }
        const MatrixView<float> in =
            layer > 0 ? MatrixView<float>{out.data - layout_.block_rows * in_stride, in_stride}
                      : input();
        const MatrixView<float> sums = {packed_, delta.stride};
        const Index n_plain = count_plain_inputs(args_, layer);
        Product<float>{n_plain, row_count_, delta.stride, as_transposed(in), delta, sums}.run();
        unpad_rows<float>(sums, n_plain, n_out, dw);
        if (layer == 0) get_ramps().compute_gradient(delta, {dw[n_plain], n_out});
        if (layer == 0 && !dinputs) break;

        const MatrixView<float> w = {packed_, in_stride};
        pad_transposed<float>({get_weights(stack) + offset, n_out}, n_in, n_out, w);
        float* const other = delta.data == deltas ? deltas + delta_size : deltas;
        const MatrixView<float> next = layer > 0 ? MatrixView<float>{other, in_stride} : dx;
        Product<float> product = {row_count_, n_out, in_stride, as_strided(delta), w, next};
        if (layer == 0 && stack > 0) product.addend = dx;
        product.run();
        delta = next;
        out = in;
      }
    }
    if (!dinputs) return;
    const Index inputs = args_.widths[0];
    unpad_rows<float>(dx, row_count_, inputs,
                      {dinputs + (member_ * batch_.b + first_) * inputs, inputs});
  }

 private:
  template <class T>
  void copy_rows(const T* x) const {
    // Random rows of a large x miss every cache, so they are prefetched.
    constexpr Index kPrefetchRows = 16, kLineValues = 64 / sizeof(T);
    const Index columns = count_plain_inputs(args_, 0), rows = row_count_;
    const MatrixView<float> in = input();
    for (Index i = -kPrefetchRows; i < rows; ++i) {
      if (batch_.rows && i + kPrefetchRows < rows) {
        const T* prefetched = x + get_source_row(i + kPrefetchRows) * columns;
        for (Index j = 0; j < columns; j += kLineValues) __builtin_prefetch(prefetched + j);
        __builtin_prefetch(prefetched + round_up<float>(columns) - 1);
      }
      if (i >= 0) pad_row(x + get_source_row(i) * columns, columns, in[i]);
    }
  }

  void gather_input() const {
    if (args_.x_is_half) {
      copy_rows(reinterpret_cast<const std::uint16_t*>(args_.x));
    } else {
      copy_rows(args_.x + member_ * args_.x_stride);
    }
    get_ramps().locate_rows(input());
  }

  void apply_sparse_layer(const float* weights, Index n_in, Index n_out,
                          MatrixView<float> out) const {
    for (Index i = 0; i < row_count_; ++i) {
      float* const sums = out[i];
      pad_row(weights + n_in * n_out, n_out, sums);
      for_each_nonzero(i, [=](Index column, float value) {
        for (Index j = 0; j < n_out; j += kStep) {
          add_to(sums + j, value * load_first(weights + column * n_out + j, n_out - j));
        }
      });
    }
  }

  void compute_sparse_gradient(MatrixView<float> delta, Index n_in, Index n_out,
                               MatrixView<float> dw) const {
    fill(dw.data, n_in * n_out, 0.f);
    for (Index i = 0; i < row_count_; ++i) {
      for_each_nonzero(i, [=](Index column, float value) {
        for (Index j = 0; j < n_out; j += kStep) {
          float* sum = dw[column] + j;
          store_first(sum, n_out - j, load_first(sum, n_out - j) + value * load(delta[i] + j));
        }
      });
    }
  }

  template <class Visit>
  void for_each_nonzero(Index i, const Visit& visit) const {
    const Index* starts = args_.row_starts + get_source_row(i);
    for (Index k = starts[0], end = starts[1]; k < end; ++k) visit(args_.columns[k], args_.x[k]);
  }

  // Multiplies `delta` by ELU's derivative, and sums its rows into `dbias`.
  void backward_elu_and_bias(bool is_activated, MatrixView<float> out, MatrixView<float> delta,
                             Index n, float* dbias) const {
    for (Index j = 0, rows = row_count_; j < n; j += kStep) {
      Vec<float> sum{};
      for (Index i = 0; i < rows; ++i) {
        const Vec<float> a = load(out[i] + j);
        Vec<float> d = load(delta[i] + j);
        if (is_activated) d += d * (a < 0 ? a : Vec<float>{});
        store(delta[i] + j, d);
        sum += d;
      }
      store_first(dbias + j, n - j, sum);
    }
  }

  void backward_normalise(const float* a, float norm, float* delta) const {
    const float inverse_norm = 1 / norm;
    const float projection = norm > kMinNorm ? dot(a, delta) * inverse_norm * inverse_norm : 0;
    for (Index j = 0; j < output_count_; j += kStep) {
      store(delta + j, (load(delta + j) - projection * load(a + j)) * inverse_norm);
    }
  }

  float dot(const float* a, const float* b) const {
    Vec<float> sum{};
    for (Index j = 0; j < output_count_; j += kStep) sum += load(a + j) * load(b + j);
    return sum_lanes(sum);
  }

  bool is_sparse(Index layer) const { return layer == 0 && args_.row_starts; }
  bool has_elu(Index layer) const {
    return layer + 1 < args_.layer_count || args_.activation != Activation::kLinear;
  }
  Index get_source_row(Index i) const {
    return batch_.rows ? batch_.rows[member_ * batch_.b + first_ + i] : first_ + i;
  }
  Index get_output_offset(Index stack, Index i) const {
    return ((member_ * batch_.b + first_ + i) * args_.stack_count + stack) * output_count_;
  }
  const float* get_weights(Index stack) const {
    return batch_.weights + member_ * batch_.weight_stride + stack * layout_.stack_weights;
  }
  MatrixView<float> input() const { return {tape_, round_up<float>(count_plain_inputs(args_, 0))}; }
  RampInputs get_ramps() const { return {args_, row_count_, input()[layout_.block_rows], packed_}; }
  float* get_tape(Index stack) const {
    return tape_ + layout_.input_tape + stack * layout_.stack_tape;
  }

  const DenseArgs args_;
  const Batch batch_;
  const DenseLayout layout_;
  const Index member_, first_, row_count_, output_count_;
  float *const tape_, *const packed_;
};

// Returns `threads`, or 1 if a pass over `rows` rows is too small to run in parallel.
inline int choose_thread_count(const DenseArgs& args, Index rows, int threads) {
  constexpr double kMinParallelWork = 2e5;  // Waking a thread takes about this many multiply-adds.
  return double(rows) * args.stack_count * count_stack_weights(args) < kMinParallelWork ? 1
                                                                                        : threads;
}

// The forward pass without gradients. `y` is (members, b, stacks * outputs).
inline void forward_dense(const DenseArgs& args, const Batch& batch, float* y, int threads) {
  const DenseLayout layout(args, batch.b, ceil_div(batch.b, kBlockRows));
  const Index per_thread = layout.max_weights + layout.block_tape;
  threads = choose_thread_count(args, batch.member_count * batch.b, threads);
  const Buffer<float> scratch(threads * per_thread);
  parallel_for(batch.member_count * layout.block_count, threads, [&](Index task, int thread) {
    float* packed = scratch + thread * per_thread;
    DenseBlock(args, batch, layout, task, packed + layout.max_weights, packed).forward(y);
  });
}

// The limits for which a loss allocates its buffers.
struct LossConfig {
  Index max_rows;    // per batch
  Index max_blocks;  // per batch; 0 if no gradient is needed
  int threads;
};

// One member's forward and backward passes through a stack, with preallocated buffers.
class DensePass {
 public:
  DensePass(const DenseArgs& args, const LossConfig& config)
      : args_(args),
        max_blocks_(config.max_blocks),
        threads_(config.threads),
        // A batch has blocks of fewer than 2 * kBlockRows rows, or `max_blocks` equal ones.
        max_layout_(args,
                    max_blocks_ ? min(config.max_rows,
                                      max(2 * kBlockRows, ceil_div(config.max_rows, max_blocks_)))
                                : 0,
                    1),
        scratch_size_(max_layout_.max_weights + 2 * max_layout_.block_rows * max_layout_.max_width +
                      max_layout_.input_tape),
        tape_(max_blocks_ * max_layout_.block_tape),
        scratch_(max_blocks_ * scratch_size_),
        partial_sums_(max<Index>(0, max_blocks_ - 1) * weight_count()) {}

  Index weight_count() const { return args_.stack_count * max_layout_.stack_weights; }
  Index output_count() const { return args_.stack_count * args_.widths[args_.layer_count]; }

  void set_input(const float* x) { args_.x = x; }

  void forward(const float* weights, const Index* rows, Index b, float* y) {
    batch_ = {1, b, weights, 0, rows};
    if (!max_blocks_) return forward_dense(args_, batch_, y, threads_);
    for_each_block([&](const DenseBlock& block, Index) { block.forward(y); });
  }

  // Backpropagates `dy` through the last forward pass. Overwrites `dweights`, and `dx` unless null.
  void backward(const float* dy, float* dweights, float* dx) {
    const Index n = weight_count();
    const Index block_count = for_each_block([&](const DenseBlock& block, Index index) {
      float* sums = index == 0 ? dweights : partial_sums_ + (index - 1) * n;
      block.backward(dy, sums, dx, scratch_ + (index * scratch_size_ + max_layout_.max_weights));
    });
    if (block_count == 1) return;
    parallel_for(ceil_div(n, kWeightsPerTask), threads_, [&](Index task, int) {
      for (Index index = 1; index < block_count; ++index) {
        const float* sums = partial_sums_ + (index - 1) * n;
        for (Index k = task * kWeightsPerTask; k < min(n, (task + 1) * kWeightsPerTask); ++k)
          dweights[k] += sums[k];
      }
    });
  }

 private:
  template <class Visit>
  Index for_each_block(const Visit& visit) const {
    const DenseLayout layout(args_, batch_.b,
                             max<Index>(1, min(batch_.b / kBlockRows, max_blocks_)));
    parallel_for(layout.block_count, choose_thread_count(args_, batch_.b, threads_),
                 [&](Index index, int) {
                   float *tape = tape_ + index * max_layout_.block_tape,
                         *packed = scratch_ + index * scratch_size_;
                   visit(DenseBlock(args_, batch_, layout, index, tape, packed), index);
                 });
    return layout.block_count;
  }

  DenseArgs args_;
  Batch batch_ = {};
  const Index max_blocks_;
  const int threads_;
  const DenseLayout max_layout_;  // of the largest block
  const Index scratch_size_;
  const Buffer<float> tape_, scratch_, partial_sums_;
};

}  // namespace
}  // namespace lite
