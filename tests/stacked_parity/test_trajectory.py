"""Three train steps of both implementations against the pin of the stacked one."""

import pytest

from fixtures import trajectory


@pytest.mark.xdist_group("pinned-steps")
@pytest.mark.parametrize("layout", [pytest.param("stacked", marks=pytest.mark.slow), "unstacked"])
def test_trajectory_matches(layout):
    trajectory.three_steps.check(trajectory.rollout_of(layout))
