"""Settings for the whole suite."""

import hypothesis

pytest_plugins = ["pytester"]

# Seeded, so that a red run is red for everyone; no deadline, since a first call compiles.
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")
