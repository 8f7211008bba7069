"""The format of `policy.json`. Its keys are the format, and `Rule`'s field names are not."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

FORMAT_VERSION = 3  # Versions 1 and 2, like the model formats beside them, have no "version" key.
_FIELDS_BY_KEY = {
    "actions": "actions",
    "higher_is_better": "higher_is_better",
    "cost": "cost",
    "unit_cost": "unit_cost",
    "budget_per_row": "budget_per_row",
    "price": "price",
    "marginal_share": "marginal_fraction",
    "without_overlap": "without_overlap",
    "average": "average",
    "targeted": "targeted",
    "ranks_ties": "ranks_ties",
    "objection": "blocking_diagnostic",
    "cost_columns": "cost_columns",
    "row_id": "row_id",
    "duplicate_fraction": "duplicate_fraction",
    "decisive_columns": "decisive_columns",
}


def write_policy(fields: Mapping[str, Any], study: Mapping[str, Any], path: Path) -> None:
    """Write the `fields` of a `Rule`, and the description of its `study`."""
    if unlisted := fields.keys() - _FIELDS_BY_KEY.values():
        raise TypeError(f"the policy format has no key for {sorted(unlisted)}")
    contents = {key: fields[name] for key, name in _FIELDS_BY_KEY.items()} | {"study": study}
    path.write_text(json.dumps({"version": FORMAT_VERSION} | contents, indent=2) + "\n", "utf-8")


def read_policy(path: Path) -> tuple[dict[str, Any], Any]:
    """The fields of the `Rule` in a file of any release, and its study if the file has one."""
    try:
        contents = dict(json.loads(path.read_text("utf-8")))
        contents = contents if "version" in contents else _migrate_unversioned(contents)
        if contents["version"] == FORMAT_VERSION:
            return {name: contents[key] for key, name in _FIELDS_BY_KEY.items()}, contents["study"]
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    except KeyError as error:
        raise ValueError(f"{path} is damaged: it has no key {error}") from None
    raise ValueError(
        f"{path} has format version {contents['version']}, and this lite_ext reads up to version "
        f"{FORMAT_VERSION}: it comes from a newer release, so upgrade lite_ext"
    )


def _migrate_unversioned(old: dict[str, Any]) -> dict[str, Any]:
    defaults = dict.fromkeys(
        ["unit_cost", "average", "objection", "cost_columns", "row_id", "decisive_columns", "study"]
    )
    old = {"duplicate_fraction": 0.0} | old
    new = defaults | {"version": FORMAT_VERSION, "targeted": True, "ranks_ties": False} | old
    new["without_overlap"] = "undecided" if old.get("comparable_only") else "average"
    if "prices" in old:  # Version 1 kept the two ends of a bisection.
        _, new["price"] = old["prices"]
    if "doses" not in old:
        return new | {"actions": old["arms"]}
    costs = [old["cost"] * abs(dose) for dose in old["doses"]]
    return new | {"actions": old["doses"], "unit_cost": old["cost"], "cost": costs}
