"""Linear maps with exact adjoints."""

from ddl_torch.operators.algebra import LinearMap
from ddl_torch.operators.base import Operator
from ddl_torch.operators.blur import Blur, gaussian_psf
from ddl_torch.operators.diagonal import Identity, Mask
from ddl_torch.operators.fourier import centred_fft, centred_ifft, crop_or_pad
from ddl_torch.operators.geometry import ConeBeam, FanBeam, Geometry, ParallelBeam
from ddl_torch.operators.gradient import Gradient
from ddl_torch.operators.patches import Patches
from ddl_torch.operators.projector import Projector
from ddl_torch.operators.reshape import Reshape
from ddl_torch.operators.resize import Resize, resize, resize_periodic
from ddl_torch.operators.sense import Sense

__all__ = [
    "Blur",
    "ConeBeam",
    "FanBeam",
    "Geometry",
    "Gradient",
    "Identity",
    "LinearMap",
    "Mask",
    "Operator",
    "ParallelBeam",
    "Patches",
    "Projector",
    "Reshape",
    "Resize",
    "Sense",
    "centred_fft",
    "centred_ifft",
    "crop_or_pad",
    "gaussian_psf",
    "resize",
    "resize_periodic",
]
