"""A candidate's learning rate, prior warm-up and validation steps."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from lite_ext.nn.optimizer import Adam

# The priors reach full strength after this many steps, or this fraction of a shorter run.
_MAX_WARM_UP_STEPS, _WARM_UP_FRACTION = 300, 0.2
# The moving average's rate is about 1 / its window in steps: a longer window is less noisy, and
# lags more. Runs of at least _LONG_RUN_STEPS use the longer one.
_AVERAGING_RATE, _LONG_RUN_AVERAGING_RATE, _LONG_RUN_STEPS = 0.02, 0.005, 5000
# Validation uses this many batches of at least this size: enough rows to show a trend, at a cost
# that doesn't grow with the data.
_VALIDATION_BATCHES, _MIN_VALIDATION_BATCH_SIZE = 32, 128


@dataclass(frozen=True)
class Schedule:
    """Linear learning-rate decay over the second half, with a moving average of the weights."""

    learning_rate: float
    batch_size: int
    max_steps: int
    patience: int  # steps without a better held-out loss
    validate_every: int

    # All members keep the step with the lowest mean loss. That is less noisy than each member's own
    # best step, and biases their held-out loss less.
    shared_best_step: ClassVar[bool] = True

    @property
    def adam(self) -> Adam:
        # The window is at most a tenth of the run.
        rate = _AVERAGING_RATE if self.max_steps < _LONG_RUN_STEPS else _LONG_RUN_AVERAGING_RATE
        return Adam(beta2=0.99, averaging_rate=max(rate, 10 / max(self.max_steps, 10)))

    @property
    def max_validation_rows(self) -> int | None:
        """The maximum number of held-out rows per validation, or None for all."""
        return _VALIDATION_BATCHES * max(self.batch_size, _MIN_VALIDATION_BATCH_SIZE)

    def compute_learning_rates(self, steps: NDArray[np.int64]) -> NDArray[np.float64]:
        return np.asarray(self.learning_rate * np.minimum(1, 2.02 - 2 * steps / self.max_steps))

    def compute_warm_up(self, steps: NDArray[np.int64]) -> NDArray[np.float64]:
        """The priors' multiplier at `steps`. At 1 they would zero an untrained network."""
        length = min(_MAX_WARM_UP_STEPS, _WARM_UP_FRACTION * self.max_steps)
        return np.asarray(np.minimum(1, steps / length))

    def round_up_to_checkpoint(self, step: float) -> int:
        """The first step, from `step` on, after which the held-out loss is evaluated."""
        return int(min(self.max_steps, -(-step // self.validate_every) * self.validate_every))
