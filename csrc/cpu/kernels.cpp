// Compiled once per instruction set, with LITE_ISA naming the `Kernels` to define. Everything that
// the headers below define has internal linkage, so the copies cannot collide at link time.
#include "cpu/kernels.h"

#include "cpu/dense.h"
#include "cpu/effect_loss.h"
#include "cpu/penalty.h"
#include "cpu/sampler.h"
#include "cpu/surrogate_loss.h"
#include "cpu/terms.h"
#include "cpu/train.h"
#include "cpu/trees.h"

namespace lite {

const Kernels LITE_ISA = {compute_penalty<float>,
                          compute_penalty<double>,
                          forward_dense,
                          {run_steps<EffectLoss>, compute_held_out_loss<EffectLoss>},
                          {run_steps<SurrogateLoss>, compute_held_out_loss<SurrogateLoss>},
                          predict_trees,
                          compute_terms,
                          multiply_terms,
                          run_chain};

}  // namespace lite
