from tests.parity.pins.conftest import bench, project

__all__ = ["bench", "project"]
