"""Apply a denoiser of real planes to any image: complex, with several channels, or a volume."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ddl_torch.methods.layout import (
    append_guide,
    apply_per_channel,
    apply_to_slices,
    apply_with_flip_and_shift,
    channels_to_complex,
    complex_to_channels,
)
from ddl_torch.tasks import Measurement

# Above this, the prior uses gradient checkpointing; the activations would exceed 4 GB.
_MAX_STORED_PIXELS = 320**2

# (planes, sigma of their errors, iteration) -> denoised planes
type Denoiser = Callable[[Tensor, Tensor, int], Tensor]
# (denoiser of planes and sigma, planes, sigma) -> denoised planes, such as `apply_to_slices`
type Batching = Callable[[Callable[[Tensor, Tensor], Tensor], Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class PlanarPrior:
    """The loop's prior, made of a denoiser that sees one channel of the image at a time.

    Attributes:
        denoiser: Takes one plane for a real image or two for a complex one, and then any guide.
        batching: Applies the denoiser to slices or to volumes.
        spin: Whether each iteration uses a different flip and shift (cycle spinning).
        guided: Whether it reads the measurement's guide, and so only the first channel.
    """

    denoiser: Denoiser
    batching: Batching = apply_to_slices
    spin: bool = False
    guided: bool = False

    def __call__(
        self, measurement: Measurement, image: Tensor, sigma: Tensor, iteration: int
    ) -> Tensor:
        def denoise_planes(planes: Tensor, sigma: Tensor) -> Tensor:
            transform_index = iteration if self.spin else 0
            return apply_with_flip_and_shift(
                lambda transformed: self.denoiser(transformed, sigma, iteration),
                planes,
                transform_index,
            )

        def denoise_channel(channel: Tensor) -> Tensor:
            arguments = denoise_planes, self.build_input(measurement, channel), sigma
            if torch.is_grad_enabled() and channel.numel() > _MAX_STORED_PIXELS:
                planes = checkpoint(self.batching, *arguments, use_reentrant=False)
            else:
                planes = self.batching(*arguments)
            return channels_to_complex(
                planes.clamp(min=0) if measurement.non_negative else planes, channel
            )

        return apply_per_channel(denoise_channel, image, first_only=self.guided)

    def build_input(self, measurement: Measurement, image: Tensor) -> Tensor:
        """Build the denoiser's input, (batch, planes, ...): real planes, followed by any guide.

        Args:
            measurement: Supplies the guide.
            image: One channel of the iterate, (batch, 1, ...).
        """
        return (
            append_guide(complex_to_channels(image), measurement)
            if self.guided
            else complex_to_channels(image)
        )
