"""Neural networks as plain torch modules, independent of measurements and tasks."""

from ddl_torch.networks.denoisers import PlainCnn, ResNet, UNet
from ddl_torch.networks.lista import Lista
from ddl_torch.networks.tiling import apply_tiled
from ddl_torch.networks.vdsr import VdsrNet

__all__ = ["Lista", "PlainCnn", "ResNet", "UNet", "VdsrNet", "apply_tiled"]
