import pytest


@pytest.fixture
def timed(benchmark):
    """Return a function that times `function` in `group`, with a warm-up call unless `rounds`."""

    def time_function(group, function, rounds=None):
        benchmark.group = group
        if rounds:
            return benchmark.pedantic(function, rounds=rounds)
        function()
        return benchmark(function)

    return time_function
