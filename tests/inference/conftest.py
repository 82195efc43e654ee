import pytest

from ddl_torch.methods import Method
from ddl_torch.methods.base import NoSettings
from ddl_torch.tasks import Measurement


class RecordingMethod(Method):
    """Record each measurement, and return a function of its direct reconstruction."""

    name = "spy"

    def __init__(self, transform=lambda images: images, *, depth=1, task=None):
        super().__init__(NoSettings(), task)
        self.transform, self.depth, self.measurements = transform, depth, []

    def forward(self, measurement: Measurement):
        self.measurements.append(measurement)
        return self.transform(measurement.reconstruct_direct())


@pytest.fixture
def spy():
    return RecordingMethod
