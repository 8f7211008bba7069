"""The migration from format 1, which named each part by its class at the time."""

from typing import Any

import numpy as np

_TAGS = {
    "AverageEffect": "estimates",
    "Bends": "asinh",
    "Category": "category",
    "Check": "check",
    "Choice": "choice",
    "DenseStack": "dense layers",
    "EffectNetwork": "effect network",
    "EncoderRecipe": "encoder recipe",
    "Encoding": "encoding",
    "Ensemble": "ensemble",
    "Features": "features",
    "LITE": "lite",
    "Likelihoods": "likelihoods",
    "Link": "link",
    "Members": "encoder members",
    "Plain": "plain basis",
    "Recipe": "recipe",
    "RidgeStage": "ridge stage",
    "Shrinkage": "shrinkage",
    "Stack": "networks",
    "Steps": "ramp basis",
    "SurrogateCATE": "surrogate cate",
    "SurrogateEncoder": "surrogate encoder",
    "SurrogateIndex": "surrogate index",
    "SurrogateNetwork": "surrogate network",
    "Topics": "topic basis",
}


def migrate(node: Any, arrays: dict[str, Any]) -> Any:
    """The same model in format 2. Any new arrays are added to `arrays`."""
    if isinstance(node, list):
        return [migrate(item, arrays) for item in node]
    if not (isinstance(node, dict) and "class" in node):
        return node

    def store_array(array: Any) -> dict[str, str]:
        arrays[name := str(len(arrays))] = array
        return {"array": name}

    tag, old = _TAGS[node["class"]], node["fields"] | node["fitted"]
    state = {key: migrate(item, arrays) for key, item in old.items() if key != "priors"}
    if tag in ("lite", "surrogate cate") and node["fitted"]:
        state["population_"] = None  # Format 1 kept no propensity.
    elif tag == "features":
        none = store_array(np.empty(0, np.int64))
        state["asinh"] = state.pop("bends")
        state["placeholders"] = _make_part("placeholders", columns=none, values=none, medians=none)
    elif tag == "ensemble":
        # Its networks and shrinkage are in standardised outcomes, and format 2's in units of y.
        centre, unit, old = state["centre"], state["unit"], state["shrinkage"]["state"]
        candidates = [
            _make_part("networks", basis=s["view"], network=s["network"], weights=s["weights"])
            for s in (stack["state"] for stack in state["stacks"])
        ]
        for candidate in candidates:
            candidate["state"] |= {"centre": centre, "unit": unit}
        stage = _make_part(
            "shrinkage",
            columns=old["columns"],
            trend=store_array(arrays[old["trend"]["array"]] * unit),
            mean=store_array(arrays[old["mean"]["array"]] * unit),
            curve_factor=old["curve_trust"],
            factor=old["trust"],
            arm_shares=old["arm_shares"],
            noise=store_array(arrays[state["noise"]["array"]] * unit**2),
        )
        blend = _make_part("blend", candidates=candidates, shares=state["shares"])
        state = {"blend": blend, "stage": stage, "binary": state["binary"]}
    return _make_part(tag, **state)


def _make_part(tag: str, /, **state: Any) -> dict[str, Any]:
    return {"tag": tag, "state": state}
