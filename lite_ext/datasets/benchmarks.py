"""Readers of the public IHDP and News benchmarks.

IHDP: Hill (2011), with the outcomes and splits of Shalit, Johansson and Sontag (2017).
News: Johansson, Shalit and Sontag (2016).
"""

import os
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from lite_ext.datasets.dataset import Dataset

TrainTest = tuple[Dataset, Dataset]

_IHDP_URL = "https://www.fredjo.com/files/"
_IHDP_FILES = {
    "ihdp_npci_1-100.train.npz": "750697c71b4f8d7a3aafff771b56a4ac4cd83ec649bf69afb04f8a5aee41a240",
    "ihdp_npci_1-100.test.npz": "a70a8acbcc4e8deb677cc9bf9e9dabeb17caaa37cdbb1d7ba06be7ffb929c41c",
}


def load_ihdp(replication: int = 1) -> TrainTest:
    """Load one replication of the IHDP benchmark.

    Reads `ihdp/ihdp_1000.npz` under the directory in the `LITE_EXT_DATA` environment variable. If
    that file is absent, downloads and caches the published replications 1-100 and verifies their
    SHA-256 checksums.

    Args:
        replication: The replication number, starting at 1.

    Returns:
        The training set and the test set.

    Raises:
        ValueError: If `replication` is out of range, or a download has the wrong checksum.
    """
    directory = os.environ.get("LITE_EXT_DATA")
    if directory and (path := Path(directory, "ihdp", "ihdp_1000.npz")).exists():
        with np.load(path) as file:
            test_rows = file["test_rows"][_to_index(replication, len(file["test_rows"]), path)]
        return _split_train_test(read_ihdp(path, replication), test_rows)

    import pooch

    cache = pooch.os_cache("lite_ext")
    train, test = (
        read_ihdp(pooch.retrieve(_IHDP_URL + name, f"sha256:{digest}", name, cache), replication)
        for name, digest in _IHDP_FILES.items()
    )
    return train, test


def read_ihdp(path: str | Path, replication: int = 1) -> Dataset:
    """Read one IHDP replication from a local file.

    Args:
        path: A published `.npz` file, `ihdp_1000.npz`, or an NPCI `.csv` file.
        replication: The replication number, starting at 1. A `.csv` file contains only one.

    Returns:
        All rows of the replication in that file.

    Raises:
        ValueError: If `replication` is out of range.
    """
    if Path(path).suffix.lower() == ".csv":
        _to_index(replication, 1, path)
        table = np.loadtxt(path, delimiter=",", ndmin=2)
        return _make_dataset(table[:, 5:], table)
    with np.load(path) as file:
        x = file["x"]
        if x.ndim == 3:
            index = _to_index(replication, x.shape[2], path)
            x, t, y, *means = (file[key][..., index] for key in ("x", "t", "yf", "mu0", "mu1"))
        else:
            index = _to_index(replication, len(file["y"]), path)
            t, y, *means = file["t"], *(file[key][index] for key in ("y", "mu0", "mu1"))
    return Dataset(x, y.astype(float), t.astype(np.int64), np.column_stack(means).astype(float))


def load_news(path: str | Path, replication: int = 1) -> TrainTest:
    """Load one replication of the News benchmark, with sparse word counts as covariates.

    Args:
        path: A local copy of https://www.fredjo.com/files/NEWS_csv.zip, or the directory that it
            was extracted to.
        replication: The replication number, starting at 1. It also seeds the split.

    Returns:
        The training set and the test set, which is a random 10% of the rows.

    Raises:
        ValueError: If the covariate and outcome files have different row counts.
    """
    root = Path(path) if Path(path).is_dir() else zipfile.Path(path)
    name = f"csv/topic_doc_mean_n5000_k3477_seed_{replication}.csv"
    with (root / f"{name}.x").open() as x_file, (root / f"{name}.y").open() as y_file:
        entries = np.loadtxt(x_file, delimiter=",", dtype=np.int64, ndmin=2)
        table = np.loadtxt(y_file, delimiter=",", ndmin=2)
    shape, (document, word, count) = tuple(entries[0, :2]), entries[1:].T
    if shape[0] != len(table):
        raise ValueError(f"{name}.x has {shape[0]} documents, but {name}.y has {len(table)}.")
    counts = sparse.csr_array((count.astype(np.float32), (document - 1, word - 1)), shape=shape)
    test_rows = np.random.default_rng(replication).permutation(len(table))[: len(table) // 10]
    return _split_train_test(_make_dataset(counts, table), test_rows)


def _make_dataset(X: Any, table: NDArray[np.float64]) -> Dataset:
    """The first columns of `table` are t, y, counterfactual y, mu0 and mu1."""
    return Dataset(X, table[:, 1], table[:, 0].astype(np.int64), table[:, 3:5])


def _split_train_test(data: Dataset, test_rows: NDArray[np.integer]) -> TrainTest:
    return data.take(np.setdiff1d(np.arange(len(data.y)), test_rows)), data.take(test_rows)


def _to_index(replication: int, count: int, path: str | Path) -> int:
    if not 1 <= replication <= count:
        raise ValueError(f"{path} contains replications 1 to {count}, not {replication}.")
    return replication - 1
