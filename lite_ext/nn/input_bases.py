"""Input bases: transformations of the feature matrix into a network's input."""

__lazy_modules__ = ["sklearn.utils.extmath"]

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from sklearn.utils.extmath import randomized_svd

from lite_ext.nn.inputs import Input, RampedRows, as_input
from lite_ext.utils.arrays import iter_chunks, subsample_rows
from lite_ext.utils.devices import Device, to_device

_MAX_SAMPLE_ROWS = 20_000  # bounds the cost of fitting a basis
_MAX_RAMP_COLUMNS = 16  # bounds the input width
# A column gets _RAMP_FACTOR * n^(1/3) ramps, within these limits. More ramps resolve finer detail,
# but leave fewer rows to estimate each weight.
_RAMP_FACTOR, _MIN_RAMPS, _MAX_RAMPS = 1.3, 4, 16
# A higher ramp needs a smaller weight for the same step, so it is regularised less.
_RAMP_HEIGHT = 1.5
_TOPIC_SCALE, _COMMON_SCALE = 0.5, 0.2  # the topics' mean standard deviation; see `common_scale`
_COUNT_EXPONENT = 0.85  # sublinear term frequency: below 1, repeats of a word count for less


@dataclass(frozen=True)
class PlainBasis:
    """The untransformed features."""

    width: int

    def __call__(self, matrix: Any, device: Device) -> Input:
        return as_input(matrix, device)


@dataclass(frozen=True, eq=False)
class RampBasis:
    """The features plus ramps (clipped columns), so that one weight can fit a threshold."""

    width: int
    sources: NDArray[np.int32]
    knots: NDArray[np.float32]

    @classmethod
    def fit(cls, matrix: Any, columns: Sequence[int]) -> Self:
        """Add ramps between quantiles of `columns`."""
        sample = matrix[subsample_rows(len(matrix), _MAX_SAMPLE_ROWS)]
        n_ramps = int(np.clip(len(matrix) ** (1 / 3) * _RAMP_FACTOR, _MIN_RAMPS, _MAX_RAMPS))
        grid = np.linspace(0, 1, 1 + n_ramps)
        edges = ((j, np.unique(np.quantile(sample[:, j], grid, method="lower"))) for j in columns)
        graded = islice(((j, ends) for j, ends in edges if len(ends) > 2), _MAX_RAMP_COLUMNS)
        ramps = [(j, *pair) for j, ends in graded for pair in pairwise(ends)]
        source, low, high = np.array(ramps).reshape(-1, 3).T
        sources = source.astype(np.int32)
        centre = sample[:, sources].clip(low, high).mean(axis=0)
        knots = np.stack([low, high, centre, _RAMP_HEIGHT / np.maximum(high - low, 1e-6)])
        return cls(matrix.shape[1] + len(sources), sources, knots.astype(np.float32))

    def __call__(self, matrix: Any, device: Device) -> Input:
        return RampedRows(
            as_input(matrix, device),
            to_device(self.sources, np.int32, device),
            to_device(self.knots, np.float32, device),
        )


@dataclass(frozen=True, eq=False)
class TopicBasis:
    """The common features, plus the leading singular directions of the rare ones (word counts).

    This is latent semantic analysis. Each row's TF-IDF vector is scaled to unit norm, so that the
    result depends on a document's content and not on its length.
    """

    width: int
    n_common: int
    common_scale: float  # below 1, or the common columns would dominate the topics
    rarity: NDArray[np.float32]  # each rare column's inverse document frequency
    directions: NDArray[np.float32]  # (rare columns, topics)
    centre: NDArray[np.float32]

    @classmethod
    def fit(cls, matrix: Any, n_common: int, n_topics: int) -> Self:
        counts = matrix[subsample_rows(matrix.shape[0], _MAX_SAMPLE_ROWS)][:, n_common:]
        idf = np.log((counts.shape[0] + 2) / (1 + (counts != 0).sum(axis=0))).astype(np.float32)
        tfidf = _compute_tfidf(counts, idf)
        directions = randomized_svd(tfidf, min(n_topics, *counts.shape), random_state=0)[2].T
        scores = _project_on_topics(tfidf, directions)
        scale = _TOPIC_SCALE / max(float(scores.std(axis=0).mean()), 1e-6)
        width = n_common + directions.shape[1]
        directions = np.ascontiguousarray(directions * scale**2, np.float32)
        return cls(width, n_common, _COMMON_SCALE, idf, directions, scores.mean(axis=0) * scale)

    def __call__(self, matrix: Any, device: Device) -> Input:
        dense = np.empty((matrix.shape[0], self.width), np.float32)
        for rows in iter_chunks(*dense.shape):
            part, common = matrix[rows], self.n_common
            dense[rows, :common] = part[:, :common].toarray() * self.common_scale
            tfidf = _compute_tfidf(part[:, common:], self.rarity)
            dense[rows, common:] = _project_on_topics(tfidf, self.directions) - self.centre
        return as_input(dense, device)


InputBasis = PlainBasis | RampBasis | TopicBasis


def _project_on_topics(tfidf: Any, directions: NDArray[np.float32]) -> Any:
    """Project each row and divide by the square root of its norm.

    A short document is mostly noise and has a small projection, so it is only partly normalised.
    """
    scores = tfidf @ directions
    return scores / np.sqrt(np.linalg.norm(scores, axis=1, keepdims=True) + 1e-12)


def _compute_tfidf(counts: Any, idf: NDArray[np.float32]) -> Any:
    values = np.copysign(np.abs(counts.data) ** _COUNT_EXPONENT, counts.data) * idf[counts.indices]
    row = np.repeat(np.arange(counts.shape[0]), np.diff(counts.indptr))
    values /= np.sqrt(np.bincount(row, values**2, counts.shape[0]) + 1e-12)[row]
    return sparse.csr_array((values, counts.indices, counts.indptr), shape=counts.shape)
