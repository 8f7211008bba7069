"""Predictions of LightGBM's trees, without LightGBM, whose import takes over a second."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import _lite_ext_cpu
import numpy as np
from numpy.typing import NDArray

from lite_ext.inference.ramps import Floats32
from lite_ext.ops import native
from lite_ext.utils.arrays import Floats, get_address


@dataclass(frozen=True, eq=False)
class Trees:
    """Trees with numeric splits, for finite inputs. Each array has a row for each tree."""

    columns: NDArray[np.int64]
    thresholds: Floats32  # A value up to this one goes left.
    left: NDArray[np.int64]  # the index of a later split, or the complement of a leaf's
    right: NDArray[np.int64]
    leaves: Floats32
    output_count: int  # The trees add to each output in turn.

    @classmethod
    def from_text(cls, text: str) -> Self:
        """Parse LightGBM's text format. Smaller trees are padded with splits that nothing reads."""
        header, *trees = (
            dict(line.split("=", 1) for line in block.splitlines() if "=" in line)
            for block in text.partition("end of trees")[0].split("\nTree=")
        )
        split_count = max(max(int(tree["num_leaves"]) for tree in trees) - 1, 1)

        def read_field(name: str, padding: Any, size: int = split_count) -> Any:
            rows = [tree[name].split() for tree in trees]
            return np.array([row + [padding] * (size - len(row)) for row in rows], type(padding))

        exact = read_field("threshold", 0.0).clip(-1e38, 1e38)
        rounded = exact.astype(np.float32)
        thresholds = np.where(rounded > exact, np.nextafter(rounded, -np.inf), rounded)
        children = np.array([read_field(f"{side}_child", ~0) for side in ("left", "right")])
        if (abs(children + 0.5) > np.where(children < 0, split_count + 1, split_count)).any():
            raise ValueError("the model's trees are damaged: a child's index is out of range")
        leaves = read_field("leaf_value", 0.0, split_count + 1).astype(np.float32)
        output_count = max(int(header["num_tree_per_iteration"]), 1)
        left, right = children
        return cls(read_field("split_feature", 0), thresholds, left, right, leaves, output_count)

    def __call__(self, inputs: Floats32) -> Floats:
        """The raw scores (n, outputs)."""
        x = np.require(inputs, np.float32, "C")
        if self._max_column >= x.shape[1]:
            raise ValueError(f"the trees read the column {self._max_column} of {x.shape[1]}")
        scores = np.empty((len(x), self.output_count))
        native.kernels.predict_trees(self._to_native(), x.ctypes.data, *x.shape, scores.ctypes.data)
        return scores

    @cached_property
    def _max_column(self) -> int:
        return int(self.columns.view(np.uint64).max())  # A negative one is then out of range.

    @native.cache_view
    def _to_native(self) -> object:
        return _lite_ext_cpu.TreeArgs(
            tree_count=len(self.columns),
            split_count=self.columns.shape[1],
            output_count=self.output_count,
            columns=get_address(self.columns, np.int64),
            thresholds=get_address(self.thresholds, np.float32),
            left=get_address(self.left, np.int64),
            right=get_address(self.right, np.int64),
            leaves=get_address(self.leaves, np.float32),
        )
