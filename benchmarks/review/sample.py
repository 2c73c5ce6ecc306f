"""A pytest plugin that keeps a seeded sample of a suite, so that a suite takes minutes."""

import collections
import inspect
import random
import sys

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--cases", type=int, default=1, help="Cases of each parametrised test.")
    parser.addoption("--tests", type=int, default=sys.maxsize, help="Tests in all.")


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    tests = collections.defaultdict(list)
    for item in items:
        # absl and chex make a method of each case, and all of them wrap the one that was written.
        function = inspect.unwrap(getattr(item, "function", item))
        tests[item.parent, getattr(function, "__code__", function)].append(item)
    draw = lambda some, most: random.Random(0).sample(some, min(most, len(some)))
    drawn = draw(list(tests.values()), config.getoption("tests"))
    kept = {item for cases in drawn for item in draw(cases, config.getoption("cases"))}
    items[:] = [item for item in items if item in kept]
