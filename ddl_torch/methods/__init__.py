"""The reconstruction methods, their registry and their checkpoints."""

from ddl_torch.methods.base import Method, Provenance, Solution, WarmStart
from ddl_torch.methods.checkpoint import save_checkpoint
from ddl_torch.methods.classical.algebraic import Art, ArtTv, Sart, SartTv
from ddl_torch.methods.classical.direct import (
    Bicubic,
    Fbp,
    FourierInversion,
    Unrestored,
    ZeroFilled,
)
from ddl_torch.methods.classical.least_squares import (
    ConjugateGradient,
    GradientDescent,
    Landweber,
    Newton,
)
from ddl_torch.methods.classical.linear import Linear
from ddl_torch.methods.classical.map import GeneralisedVariation, MaximumAPosteriori
from ddl_torch.methods.classical.mri.auto_smash import AutoSmash
from ddl_torch.methods.classical.mri.grappa import Grappa
from ddl_torch.methods.classical.mri.l1_espirit import L1Espirit
from ddl_torch.methods.classical.mri.nlinv import Nlinv
from ddl_torch.methods.classical.mri.sense import CgSense
from ddl_torch.methods.classical.mri.spirit import Spirit
from ddl_torch.methods.classical.tv import TotalVariation
from ddl_torch.methods.dictionary.dual_dictionary import DualDictionary
from ddl_torch.methods.dictionary.ista import IstaDictionary
from ddl_torch.methods.dictionary.lista import ListaDictionary
from ddl_torch.methods.dictionary.modality_translation import BaseCt
from ddl_torch.methods.dictionary.single_dictionary import SingleDictionary
from ddl_torch.methods.learned.image_network import ImageNetwork
from ddl_torch.methods.learned.modl import Modl
from ddl_torch.methods.learned.pnp import PlugAndPlay
from ddl_torch.methods.learned.postprocessing import Resnet, Unet
from ddl_torch.methods.learned.varnet import Varnet
from ddl_torch.methods.learned.vdsr import Vdsr
from ddl_torch.methods.loading import load_checkpoint, load_model
from ddl_torch.methods.registry import build_method, get_method_class, list_method_names, register

__all__ = [
    "Art",
    "ArtTv",
    "AutoSmash",
    "BaseCt",
    "Bicubic",
    "CgSense",
    "ConjugateGradient",
    "DualDictionary",
    "Fbp",
    "FourierInversion",
    "GeneralisedVariation",
    "GradientDescent",
    "Grappa",
    "ImageNetwork",
    "IstaDictionary",
    "L1Espirit",
    "Landweber",
    "Linear",
    "ListaDictionary",
    "MaximumAPosteriori",
    "Method",
    "Modl",
    "Newton",
    "Nlinv",
    "PlugAndPlay",
    "Provenance",
    "Resnet",
    "Sart",
    "SartTv",
    "SingleDictionary",
    "Solution",
    "Spirit",
    "TotalVariation",
    "Unet",
    "Unrestored",
    "Varnet",
    "Vdsr",
    "WarmStart",
    "ZeroFilled",
    "build_method",
    "get_method_class",
    "list_method_names",
    "load_checkpoint",
    "load_model",
    "register",
    "save_checkpoint",
]
