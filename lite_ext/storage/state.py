"""Between a model and its state: JSON values, with the arrays kept apart.

A part is {"tag": ..., "state": {key: value}}, as `schema` lists them. An array is {"array": name}
or, if it belongs on the device, {"tensor": name}. A dict is {"mapping": {key: value}}. A part that
occurs again is {"same": n}, where n is the first one's "id".
"""

import importlib
from typing import Any

import numpy as np

from lite_ext.storage.schema import PARTS, Part, parse_keys
from lite_ext.utils.devices import (
    Device,
    to_device,
    to_numpy,
)

_TAGS = {f"lite_ext.{part.path}": tag for tag, part in PARTS.items()}


def to_state(model: object) -> tuple[Any, dict[str, Any]]:
    from sklearn.frozen import FrozenEstimator

    arrays: dict[str, Any] = {}
    seen: dict[int, int] = {}

    def store_array(array: Any) -> str:
        arrays[name := str(len(arrays))] = np.ascontiguousarray(array)
        return name

    def encode_attribute(part: Part, key: str, value: Any) -> Any:
        if key in part.tensors.split():
            return {"tensor": store_array(to_numpy(value))}
        return value and str(value) if key == "device" else encode_value(value)

    def encode_value(value: Any) -> Any:
        if isinstance(value, FrozenEstimator):
            value = value.estimator
        if isinstance(value, np.generic):
            value = value.item()
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, tuple | list):
            return [encode_value(item) for item in value]
        if isinstance(value, dict):
            return {"mapping": {key: encode_value(item) for key, item in value.items()}}
        if isinstance(value, np.ndarray):
            return {"array": store_array(value)}
        if id(value) in seen:
            return {"same": seen[id(value)]}
        kind = type(value)
        if (tag := _TAGS.get(f"{kind.__module__}.{kind.__name__}")) is None:
            raise TypeError(
                f"can't save a model that holds a {kind.__name__}: only lite_ext's own parts can "
                "be stored without pickle"
            )
        number = seen[id(value)] = len(seen)
        # An estimator that is only a setting of another has not been fitted.
        fitted = {
            key: name for key, name in parse_keys(PARTS[tag].fitted).items() if name in vars(value)
        }
        attributes = parse_keys(PARTS[tag].given) | fitted
        unlisted = [
            name for name in vars(value) if name[-1] == "_" and name not in attributes.values()
        ]
        if unlisted:
            raise TypeError(
                f"can't save a {kind.__name__} whose fitted attributes include {unlisted}: the "
                "model format has no key for them, so they would be lost"
            )
        contents = {
            key: encode_attribute(PARTS[tag], key, getattr(value, name))
            for key, name in attributes.items()
        }
        return {"tag": tag, "id": number, "state": contents}

    return encode_value(model), arrays


def from_state(state: Any, arrays: dict[str, Any], device: Device) -> Any:
    built: dict[int | None, Any] = {}

    def decode_node(node: Any) -> Any:
        if isinstance(node, list):
            return tuple(map(decode_node, node))
        if not isinstance(node, dict):
            return node
        if "array" in node:
            return arrays[node["array"]]
        if "tensor" in node:
            return to_device(arrays[node["tensor"]], None, device)
        if "mapping" in node:
            return {key: decode_node(item) for key, item in node["mapping"].items()}
        if "same" in node:
            return built[node["same"]]
        if node["tag"] not in PARTS:
            raise ValueError(f"the model has a {node['tag']!r}, from a newer release of lite_ext")
        part, contents = (
            PARTS[node["tag"]],
            {key: decode_node(x) for key, x in node["state"].items()},
        )
        if "device" in contents:
            contents["device"] = str(device)
        module, _, name = part.path.rpartition(".")
        kind = getattr(importlib.import_module(f"lite_ext.{module}"), name)
        value = kind(**{name: contents[key] for key, name in parse_keys(part.given).items()})
        for key, name in parse_keys(part.fitted).items():
            if key in contents:
                setattr(value, name, contents[key])
        built[node.get("id")] = value
        return value

    return decode_node(state)
