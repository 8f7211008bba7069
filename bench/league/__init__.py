"""The league: published and semi-synthetic benchmark problems, with the peers' stored errors.

Each problem is determined by its name, so the errors in peers.csv stay comparable.
"""

from bench.league import competitions, doses, published, skewed, survival, tables
from bench.league.problem import Suite


def select_problems(substrings: list[str]) -> Suite:
    """Return those whose names contain any of `substrings`; if empty, all but doses and times."""
    discrete = tables.build_suite() | published.build_suite() | competitions.build_suite()
    discrete |= skewed.build_suite()
    if not substrings:
        return discrete
    problems = discrete | doses.build_suite() | survival.build_suite()
    return {name: make for name, make in problems.items() if any(s in name for s in substrings)}
