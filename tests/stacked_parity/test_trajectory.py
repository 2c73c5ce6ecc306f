"""Three train steps of both implementations against the pin of the stacked one."""

import pytest

from fixtures import trajectory


@pytest.mark.xdist_group("pinned-steps")
@pytest.mark.parametrize("layout", [pytest.param("stacked", marks=pytest.mark.slow), "unstacked"])
def test_trajectory_matches(layout):
    candidate = trajectory.rollout_of(trajectory.pinned_step(layout))
    trajectory.three_steps.check(candidate, convert=trajectory.CONVERT[layout])
