"""VDSR (Kim, Lee and Lee 2016)."""

from torch import Tensor, nn

from ddl_torch.networks.layers import Convolution, copy_to_channels_last, emphasise_detail


class VdsrNet(nn.Module):
    """A super-resolution network that adds a learned residual to an interpolated image.

    The paper's network has depth 20, width 64, biases and no detail gain.

    Args:
        depth: Number of convolutional layers.
        width: Number of feature channels.
        bias: Whether the layers have biases. Without them, the output scales with the input, so the
            network serves any contrast.
        detail_gain: Gain of `emphasise_detail` on the input. The residual is divided by 1 + gain.

    Attributes:
        receptive_radius: Maximum distance in pixels at which an input affects an output.
    """

    def __init__(self, depth: int, width: int, *, bias: bool, detail_gain: float) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for in_channels in [1] + [width] * (depth - 2):
            layers += [Convolution(in_channels, width, bias=bias), nn.ReLU()]
        self.layers = nn.Sequential(*layers, Convolution(width, 1, bias=bias, zero_init=True))
        self.detail_gain = detail_gain
        self.receptive_radius = depth + 1

    def forward(self, images: Tensor) -> Tensor:
        """Restore the detail of interpolated images.

        Args:
            images: Images already interpolated to the output size, (batch, 1, H, W).

        Returns:
            Restored images, (batch, 1, H, W).
        """
        features = copy_to_channels_last(emphasise_detail(images, self.detail_gain))
        for index, layer in enumerate(list(self.layers)[::2]):  # `rectify` replaces the ReLUs
            features = layer(features, rectify=index > 0)
        return images + features / (1 + self.detail_gain)
