"""A pytest plugin that keeps a few cases of each parametrised test, so that a suite takes minutes."""

import collections
import inspect
import random

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--cases", type=int, default=2)


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    tests = collections.defaultdict(list)
    for item in items:
        # absl and chex make a method of each case, and all of them wrap the one that was written.
        function = inspect.unwrap(getattr(item, "function", item))
        tests[item.parent, getattr(function, "__code__", function)].append(item)
    most = config.getoption("cases")
    kept = {x for cases in tests.values() for x in random.Random(0).sample(cases, min(most, len(cases)))}
    items[:] = [item for item in items if item in kept]
