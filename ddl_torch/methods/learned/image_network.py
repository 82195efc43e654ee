"""The base class for a user-defined image-to-image network."""

from typing import Any

from torch import Tensor, nn

from ddl_torch.methods.base import Method
from ddl_torch.methods.layout import (
    apply_per_channel,
    apply_to_slices,
    channels_to_complex,
    complex_to_channels,
)
from ddl_torch.tasks import Measurement, Task


class ImageNetwork(Method):
    """A network from the direct image to the clean one. A subclass defines `name` and `build`."""

    kind = "learned"
    recipe = "supervised"
    fits_data = False

    def __init__(self, settings: Any = None, task: Task | None = None, **values: Any) -> None:
        super().__init__(settings, task, **values)
        assert task is not None
        self.network = self.build(task.channels)

    def build(self, channels: int) -> nn.Module:
        """Build a network that maps (batch, channels, H, W) to the same shape, for any H and W.

        Args:
            channels: 1 for real images, or 2 for the real and imaginary parts of MRI.
        """
        raise NotImplementedError

    def reconstruct(self, measurement: Measurement) -> Tensor:
        def denoise_channel(direct: Tensor) -> Tensor:
            planes = apply_to_slices(
                lambda x, _: self.network(x),
                complex_to_channels(direct),
                measurement.effective_sigma,
            )
            return channels_to_complex(planes, direct)

        return apply_per_channel(
            denoise_channel, measurement.reconstruct_direct(), first_only=False
        )
