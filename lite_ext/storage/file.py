"""One safetensors file, with the model's state as JSON in its header. Loading runs no code."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from lite_ext.storage import format1, format2
from lite_ext.storage.state import from_state, to_state
from lite_ext.utils.atomic import atomic_write
from lite_ext.utils.devices import Device, resolve_device

FORMAT_VERSION = 3
# Each takes the state and the arrays of one version to those of the next.
_MIGRATIONS = {1: format1.migrate, 2: format2.migrate}


def save(model: object, path: str | os.PathLike[str], *, overwrite: bool) -> None:
    state, arrays = to_state(model)
    text = json.dumps(state)
    header = {
        "format": "lite_ext",
        "version": str(FORMAT_VERSION),
        "model": text,
        "sha256": _compute_digest(text, arrays),
    }
    with atomic_write(path, overwrite=overwrite) as temporary:
        temporary.write_bytes(safetensors.numpy.save(arrays, header))


def load(path: str | os.PathLike[str], *, device: Device = "cpu") -> Any:
    """Open a saved estimator of any release. Loading runs no code from the file.

    Args:
        path: The file that the estimator's `save` wrote.
        device: The torch device for its networks, wherever they were trained.

    Returns:
        The fitted estimator.

    Raises:
        FileNotFoundError: There is no file at `path`.
        ValueError: The file is damaged, is not a model, or is from a newer release.
    """
    if not Path(path).is_file():
        raise FileNotFoundError(f"there is no model file at {path}")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            header = file.metadata() or {}
            if header.get("format") != "lite_ext":
                raise ValueError(f"{path} is a safetensors file, but not a lite_ext model")
            arrays = {name: np.array(file.get_tensor(name)) for name in file.offset_keys()}
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is damaged, or is not a lite_ext model: {error}") from error
    if (version := header.get("version", "")) not in map(str, range(1, FORMAT_VERSION + 1)):
        raise ValueError(
            f"{path} has format version {version}, and this lite_ext reads up to version "
            f"{FORMAT_VERSION}: it comes from a newer release, so upgrade lite_ext"
        )
    if header.get("sha256") != _compute_digest(header.get("model", ""), arrays):
        raise ValueError(f"{path} is damaged: its contents don't match their checksum")
    state = json.loads(header["model"])
    for older in range(int(version), FORMAT_VERSION):
        state = _MIGRATIONS[older](state, arrays)
    return from_state(state, arrays, resolve_device(device))


def _compute_digest(text: str, arrays: dict[str, Any]) -> str:
    digest = hashlib.sha256(text.encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype} {array.shape}".encode() + array.tobytes())
    return digest.hexdigest()
