"""Three train steps of both implementations against the pin of the stacked one."""

import pytest

from fixtures import trajectory
from fixtures.compiling import unoptimized


@pytest.mark.parametrize("layout", trajectory.LAYOUTS)
def test_trajectory_matches(layout):
    with unoptimized():
        trajectory.three_steps.check(trajectory.rollout_of(layout))
