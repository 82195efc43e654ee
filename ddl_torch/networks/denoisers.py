"""Residual denoisers for unrolled reconstruction.

Each maps images, (batch, channels, H, W), and their noise sigma, (batch, 1, 1, 1), to denoised
images.
"""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from ddl_torch.errors import InputError
from ddl_torch.networks.layers import Convolution, copy_to_channels_last, emphasise_detail
from ddl_torch.networks.tiling import apply_tiled


def check_widths(widths: Sequence[int]) -> None:
    """Check the layer widths of a network.

    Args:
        widths: Number of feature channels per layer or resolution level.

    Raises:
        InputError: If `widths` is empty or contains a value below 1.
    """
    if not widths or min(widths) < 1:
        raise InputError(f"widths={widths} must be a non-empty list of positive channel counts.")


class PlainCnn(nn.Module):
    """The denoiser of the MoDL paper: normalised 3 x 3 layers that ignore the noise sigma.

    Each image is normalised by its own statistics, which is batch norm at a batch size of 1.
    Running averages would mix the statistics of all unrolled iterations, and fit none of them.

    Args:
        channels: Number of image channels.
        widths: Number of feature channels of each hidden layer.
    """

    def __init__(self, channels: int, widths: Sequence[int]) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for in_channels, out_channels in pairwise([channels, *widths]):
            layers += [
                Convolution(in_channels, out_channels, bias=False),
                nn.GroupNorm(out_channels, out_channels),
                nn.ReLU(),
            ]
        self.layers = nn.Sequential(*layers, Convolution(widths[-1], channels, zero_init=True))

    def forward(self, images: Tensor, noise_sigma: Tensor) -> Tensor:
        """Denoise images.

        Args:
            images: Noisy images, (batch, channels, H, W).
            noise_sigma: Ignored, and accepted for compatibility with `UNet`.

        Returns:
            Denoised images, (batch, channels, H, W).
        """
        return images + self.layers(copy_to_channels_last(images))


class _ResidualBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.second = Convolution(width, width), Convolution(width, width)
        self.second.weight.data.mul_(0.3)

    def forward(self, features: Tensor) -> Tensor:
        return self.second(self.first(features), rectify=True, skip=features)


class UNet(nn.Module):
    """A residual U-Net that begins at half resolution, which quarters its cost.

    Its input detail and its residual are in units of the noise sigma, so one set of weights serves
    any noise level.

    Args:
        channels: Number of image channels to denoise.
        widths: Number of feature channels at each resolution level, finest first.
        guide_channels: Number of additional input channels that only condition the network.

    Attributes:
        shift_period: The network commutes with shifts by multiples of this many pixels.
        receptive_radius: Maximum distance in pixels at which an input affects an output.
    """

    def __init__(self, channels: int, widths: Sequence[int], guide_channels: int = 0) -> None:
        super().__init__()
        self.channels = channels
        self.head = Convolution(4 * (channels + guide_channels), widths[0])
        self.tail = Convolution(widths[0], 4 * channels, zero_init=True)
        self.encoders = nn.ModuleList(_ResidualBlock(width) for width in widths)
        self.decoders = nn.ModuleList(_ResidualBlock(width) for width in widths)
        self.downs = nn.ModuleList(nn.Conv2d(a, b, 2, stride=2) for a, b in pairwise(widths))
        self.ups = nn.ModuleList(nn.ConvTranspose2d(b, a, 2, stride=2) for a, b in pairwise(widths))
        self.shift_period = 2 ** len(widths)
        self.receptive_radius = 9 * self.shift_period

    def forward(self, images: Tensor, noise_sigma: Tensor) -> Tensor:
        """Denoise images.

        Args:
            images: Noisy images followed by guides, (batch, channels + guide_channels, H, W).
            noise_sigma: Positive noise standard deviation, (batch, 1, 1, 1), in the images' units.

        Returns:
            Denoised images, (batch, channels, H, W).
        """
        height, width = images.shape[2:]
        padding = (0, -width % self.shift_period, 0, -height % self.shift_period)
        images, guide_images = images[:, : self.channels], images[:, self.channels :]
        features = torch.cat([emphasise_detail(images, 0.2 / noise_sigma), guide_images], 1)
        features = functional.pad(features, padding, "replicate")
        features = self._apply_level(
            self.head(copy_to_channels_last(functional.pixel_unshuffle(features, 2)))
        )
        residual = functional.pixel_shuffle(self.tail(features), 2)
        return images + noise_sigma * residual[..., :height, :width]

    def denoise_tiled(self, images: Tensor, noise_sigma: Tensor) -> Tensor:
        """Compute the result of `forward` in tiles of 512 x 512 pixels, to bound peak memory.

        Args:
            images: Noisy images followed by guides, (batch, channels + guide_channels, H, W).
            noise_sigma: Positive noise standard deviation, (batch, 1, 1, 1), in the images' units.

        Returns:
            Denoised images, (batch, channels, H, W).
        """
        denoise = partial(self, noise_sigma=noise_sigma)
        return apply_tiled(
            denoise,
            images,
            receptive_radius=self.receptive_radius,
            shift_period=self.shift_period,
            tile_size=512,
        )

    def denoise_per_channel(self, images: Tensor, noise_sigma: Tensor) -> Tensor:
        """Apply a single-channel network to each channel separately, in tiles.

        Args:
            images: Noisy images, (batch, C, H, W), such as real and imaginary parts with C = 2.
            noise_sigma: Positive noise standard deviation, (batch, 1, 1, 1), in the images' units.

        Returns:
            Denoised images, (batch, C, H, W).
        """
        return torch.cat(
            [self.denoise_tiled(channel, noise_sigma) for channel in images.split(1, 1)], 1
        )

    def _apply_level(self, features: Tensor, depth: int = 0) -> Tensor:
        features = self.encoders[depth](features)
        if depth < len(self.downs):
            coarse = self._apply_level(self.downs[depth](features), depth + 1)
            features = features + self.ups[depth](coarse)
        return self.decoders[depth](features)


class ResNet(UNet):
    """The U-Net's head and tail around residual blocks of one width and resolution.

    Args:
        channels: Number of image channels to denoise.
        width: Number of feature channels.
        block_count: Number of residual blocks.
        guide_channels: Number of additional input channels that only condition the network.
    """

    def __init__(
        self, channels: int, width: int, block_count: int, guide_channels: int = 0
    ) -> None:
        super().__init__(channels, [width], guide_channels)
        self.encoders = nn.ModuleList(
            [nn.Sequential(*(_ResidualBlock(width) for _ in range(block_count)))]
        )
        self.decoders = nn.ModuleList([nn.Identity()])
        self.receptive_radius = 4 * block_count + 8
