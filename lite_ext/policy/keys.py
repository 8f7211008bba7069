"""Each row's tie-break key, which depends on the row alone and not on its position or batch.

Saved policies depend on these hashes, so they must stay the same in every release.
"""

import zlib
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lite_ext.data.columns import Table, describe_column, factorize, reject_rows, take_rows
from lite_ext.data.encoding import Encoding
from lite_ext.utils.arrays import iter_chunks, to_dense

# SplitMix64's increment and multipliers (Steele, Lea and Flood 2014).
_INCREMENT, *_MULTIPLIERS = np.uint64([0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB])


def hash_row_ids(column: pd.Series) -> NDArray[np.uint32]:
    """17, 17.0 and "17" are the same ID."""
    codes, labels = factorize(column)
    reject_rows(codes < 0, describe_column("row_id", column), "missing")
    checksums = np.fromiter((zlib.crc32(label.encode()) for label in labels), np.uint64)
    return _mix_bits(checksums).astype(np.uint32)[codes]


def hash_covariates(table: Table, encoding: Encoding) -> NDArray[np.uint32]:
    table = encoding.align(table)
    keys = np.empty(table.shape[0], np.uint32)
    for rows in iter_chunks(len(keys), encoding.n_columns):
        numbers, codes = encoding.split(take_rows(table, rows))
        keys[rows] = hash_numbers(np.column_stack([to_dense(numbers), *codes]))
    return keys


def hash_numbers(values: NDArray[Any]) -> NDArray[np.uint32]:
    """Hash each row of `values` in float32, to which a large file's numbers are rounded."""
    with np.errstate(over="ignore"):
        rounded = values.astype(np.float32) + 0  # which turns -0 into 0
    bits = np.where(np.isnan(rounded), np.float32(np.inf), rounded).view(np.uint32)
    salts = _mix_bits(np.arange(values.shape[1], dtype=np.uint64))
    return _mix_bits(_mix_bits(bits + salts).sum(axis=1)).astype(np.uint32)


def _mix_bits(values: NDArray[Any]) -> NDArray[np.uint64]:
    values = values + _INCREMENT
    for shift, multiplier in zip((30, 27), _MULTIPLIERS, strict=True):
        values = (values ^ values >> shift) * multiplier
    return np.asarray(values ^ values >> 31)
