"""Layers and functions shared by the convolutional networks."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from ddl_torch.networks._kernels.winograd import Winograd, can_use_winograd


class Convolution(nn.Conv2d):
    """A size-preserving 3 x 3 convolution with He initialisation, by Winograd where that applies.

    Args:
        in_channels: Number of input channels.
        out_channels: Number of output channels.
        bias: Whether to add a learned bias, initially zero.
        zero_init: Whether the weights start at zero. In the last layer of a residual network, this
            makes the untrained network the identity.
    """

    def __init__(
        self, in_channels: int, out_channels: int, *, bias: bool = True, zero_init: bool = False
    ) -> None:
        super().__init__(in_channels, out_channels, 3, padding=1, bias=bias)
        nn.init.kaiming_normal_(self.weight, nonlinearity="relu")
        if zero_init:
            nn.init.zeros_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, input: Tensor, rectify: bool = False, skip: Tensor | None = None) -> Tensor:
        """Apply the convolution, optionally fused with a ReLU and a skip connection.

        Args:
            input: Features, (batch, in_channels, H, W).
            rectify: Whether to apply a ReLU to `input` first.
            skip: Tensor added to the result, or None.

        Returns:
            Features, (batch, out_channels, H, W).
        """
        if can_use_winograd(input, self.weight, skip):
            return Winograd.apply(input, self.weight, self.bias, skip, rectify)
        features = super().forward(input.relu() if rectify else input)
        return features if skip is None else skip + features


def emphasise_detail(images: Tensor, gain: float | Tensor) -> Tensor:
    """Amplify each pixel's difference from its 3 x 3 mean, which is an invertible sharpening.

    A restoration's correction is about 1% of the image's range. Without this gain, a network spends
    its first thousands of steps learning to detect it.

    Args:
        images: Images, (batch, channels, H, W).
        gain: Non-negative multiple of the difference that is added, broadcastable to `images`.

    Returns:
        Sharpened images, (batch, channels, H, W).
    """
    local_mean = functional.avg_pool2d(functional.pad(images, (1,) * 4, "replicate"), 3, stride=1)
    return images + gain * (images - local_mean)


def copy_to_channels_last(images: Tensor) -> Tensor:
    """Copy images to the channels-last memory format, in which CPU convolutions are fastest.

    The explicit copy sets channels-last strides even for a single channel.

    Args:
        images: Images, (batch, channels, H, W).

    Returns:
        A tensor with the same shape and values.
    """
    return torch.empty_like(images, memory_format=torch.channels_last).copy_(images)
