"""The Lightning modules, their shared data module and callbacks."""

from ddl_torch.training.callbacks import ImageLogger
from ddl_torch.training.data_module import ScanDataModule
from ddl_torch.training.modules import (
    ListaModule,
    ModlModule,
    ReconstructionModule,
    VdsrModule,
    build_lightning_module,
)
from ddl_torch.training.progress import StepProgress
from ddl_torch.training.recipe import Recipe

__all__ = [
    "ImageLogger",
    "ListaModule",
    "ModlModule",
    "Recipe",
    "ReconstructionModule",
    "ScanDataModule",
    "StepProgress",
    "VdsrModule",
    "build_lightning_module",
]
