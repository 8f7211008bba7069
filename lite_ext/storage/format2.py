"""The migration from format 2.

Its surrogate checks had a message but no values, and its effects were additive regressions alone.
"""

from typing import Any

_SEVERITIES = {True: "passed", False: "warning", None: "note"}


def migrate(node: Any, arrays: dict[str, Any]) -> Any:
    """The same model in format 3."""
    if isinstance(node, list):
        return [migrate(item, arrays) for item in node]
    if not (isinstance(node, dict) and "tag" in node):
        return node
    state = {key: migrate(item, arrays) for key, item in node["state"].items()}
    if node["tag"] == "check":
        severity = _SEVERITIES[state.pop("passed")]
        state |= {"severity": severity, "title": state["name"], "values": {"mapping": {}}}
    if node["tag"] == "lite":
        state["horizon"] = None
    if node["tag"] == "surrogate index":
        state["explained_fraction"] = None
    if node["tag"] == "dose stage":
        state["offset"] = 0.0
    if node["tag"] == "effect regression":
        parts = {"additive": node | {"state": state}, "multiplicative": None, "tail": None}
        return {"tag": "effect mixture", "state": parts | {"tail_variance": 0.0, "shift": 0.0}}
    return node | {"state": state}
