"""The policy tree against scikit-learn's greedy trees of depth 3, on simulated predicted gains.

    python -m bench.policy_tree --draws 10

Each leaf takes the action with the highest mean gain on the training rows. `gain` is the gain on
new rows over the best constant action, as a fraction of that of the best action for each row.
`leaves` is counted after merging sibling leaves with the same action in scikit-learn's trees, which
are otherwise unpruned. Their time excludes the one-hot encoding.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from lite_ext.data.sample import Covariates
from lite_ext.data.scaling import Features
from lite_ext.policy.tree import Tree
from lite_ext.utils.arrays import Codes, Floats, sum_by_group

TRAINING_ROWS, TEST_ROWS = 5000, 20_000
NOISE_FRACTION = 0.1  # of the gains' standard deviation, as a model's predictions are not exact

# Each function returns the gain of each treated arm over the control.
SCENARIOS: dict[str, Callable[[pd.DataFrame], list[Any]]] = {
    "subgroup: threshold": lambda t: [(t.x0 > 0.3) - 0.4],
    "subgroup: two conditions": lambda t: [((t.x0 > 0) & (t.x1 < 0.5)) - 0.3],
    "subgroup: rare": lambda t: [((t.x0 > 1) & (t.x1 > 0)) - 0.1],
    "subgroup: interval": lambda t: [t.x0.between(-0.4, 0.8) - 0.5],
    "linear: one column": lambda t: [t.x0 - 0.5],
    "linear: two columns": lambda t: [t.x0 + t.x1],
    "linear: five columns": lambda t: [t.loc[:, "x0":"x4"] @ [1, 0.8, 0.6, 0.4, 0.2]],
    "linear: skewed": lambda t: [np.exp(t.x0) + 0.5 * t.x1 - 1],
    "interaction: XOR": lambda t: [((t.x0 > 0) ^ (t.x1 > 0)) - 0.5],
    "interaction: product": lambda t: [t.x0 * t.x1],
    "interaction: product and slope": lambda t: [t.x0 * t.x1 + 0.5 * t.x2],
    "interaction: binary modifier": lambda t: [t.x0 * (2 * t.member - 1) + 0.3 * t.x1],
    "categorical: one level": lambda t: [(t.city == "a") - 0.2],
    "categorical: level and slope": lambda t: [t.city.isin(["a", "b"]) + 0.5 * t.x0 - 0.4],
    "categorical: level and subgroup": lambda t: [((t.city == "c") | (t.x0 > 1)) - 0.3],
    "missing: indicator": lambda t: [t.age.isna() + 0.2 * t.x0 - 0.3],
    "missing: like high values": lambda t: [(t.age.fillna(70) - 50) / 15 + 0.5 * t.x0],
    "three arms: subgroups": lambda t: [(t.x0 > 0) - 0.5, 2 * (t.x1 > 0.5) - 1],
    "three arms: linear": lambda t: [t.x0, t.x1],
    "three arms: interaction": lambda t: [t.x0 * t.x1, t.x2 - 0.5],
}


def simulate_table(n_rows: int, rng: np.random.Generator) -> pd.DataFrame:
    table = pd.DataFrame(rng.normal(size=(n_rows, 12))).add_prefix("x")
    return table.assign(
        member=rng.integers(2, size=n_rows),
        city=pd.Categorical(rng.choice(list("abcdef"), n_rows)),
        age=np.where(rng.random(n_rows) < 0.2, np.nan, rng.uniform(18, 80, n_rows)),
    )


def list_leaf_actions(tree: Any, actions: Codes, node: int = 0) -> list[int]:
    """Return the actions of the leaves below `node`, merging any subtree with a single action."""
    if tree.children_left[node] < 0:
        return [actions[node]]
    children = tree.children_left[node], tree.children_right[node]
    leaves = [action for child in children for action in list_leaf_actions(tree, actions, child)]
    return leaves[:1] if len(set(leaves)) == 1 else leaves


def measure_draw(scenario: str, draw: int) -> Iterator[dict[str, Any]]:
    rng, n_rows = np.random.default_rng(draw), TRAINING_ROWS + TEST_ROWS
    table = simulate_table(n_rows, rng)
    effects = np.column_stack(SCENARIOS[scenario](table)).astype(float)
    effects += NOISE_FRACTION * effects.std(axis=0) * rng.normal(size=effects.shape)
    gains, test_gains = np.split(np.c_[np.zeros(n_rows), effects], [TRAINING_ROWS])
    covariates = Covariates(table, np.zeros((n_rows, 0), np.float32), Features.fit(table))
    x = pd.get_dummies(table).to_numpy(np.float32)

    def choose_actions(leaf: Codes) -> Codes:
        return sum_by_group(leaf[:TRAINING_ROWS], gains).argmax(axis=1)

    def compute_gain_fraction(leaf: Codes) -> float:
        chosen: Floats = test_gains[np.arange(TEST_ROWS), choose_actions(leaf)[leaf[-TEST_ROWS:]]]
        baseline = test_gains.mean(axis=0).max()
        return float((chosen.mean() - baseline) / (test_gains.max(axis=1).mean() - baseline))

    start = time.process_time()
    tree = Tree.fit(covariates.take(np.arange(TRAINING_ROWS)), gains)
    result = {"ms": 1e3 * (time.process_time() - start), "leaves": len(tree.leaves)}
    gain = compute_gain_fraction(tree.find_leaves(covariates, n_rows))
    yield result | {"method": "lite_ext", "gain": gain}

    margin = np.diff(np.sort(gains)[:, -2:]).ravel()  # of the best action over the second best
    for method, model_class, target, weight in (
        ("classifier", DecisionTreeClassifier, gains.argmax(axis=1), margin),
        ("regressor", DecisionTreeRegressor, gains - gains.mean(axis=1, keepdims=True), None),
    ):
        start = time.process_time()
        model = model_class(max_depth=3, random_state=0).fit(x[:TRAINING_ROWS], target, weight)
        result, leaf = {"ms": 1e3 * (time.process_time() - start)}, model.apply(x)
        leaf_count = len(list_leaf_actions(model.tree_, choose_actions(leaf)))
        yield result | {"method": method, "gain": compute_gain_fraction(leaf), "leaves": leaf_count}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--draws", type=int, default=10)
    draws = range(parser.parse_args().draws)
    results = pd.DataFrame(
        {"scenario": scenario, "draw": draw} | row
        for scenario in SCENARIOS
        for draw in draws
        for row in measure_draw(scenario, draw)
    ).pivot(index=["scenario", "draw"], columns="method", values=["gain", "leaves", "ms"])
    table = results.groupby("scenario").mean()
    table.loc["all"] = results.mean()
    print(table.round(3).to_string())
    lead = results["gain"].rsub(results["gain", "lite_ext"], axis=0).drop(columns="lite_ext")
    print("\nLead of lite_ext in gain, with its standard error over the draws")
    print(lead.groupby("draw").mean().agg(["mean", "sem"]).round(3).to_string())


if __name__ == "__main__":
    main()
