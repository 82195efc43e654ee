"""Measurement types, and the tasks that simulate them from clean images."""

from ddl_torch.tasks.base import Seed, Task
from ddl_torch.tasks.ct.cbct_sr import CbctSuperResolution
from ddl_torch.tasks.ct.measurement import CtMeasurement
from ddl_torch.tasks.ct.simulation import CtFromMri, CtTask, FewViewCt, LimitedAngleCt, LowDoseCt
from ddl_torch.tasks.image.deblur import Deblur, DeblurMeasurement
from ddl_torch.tasks.image.denoise import Denoise, DenoiseMeasurement
from ddl_torch.tasks.image.inpaint import Inpaint, InpaintMeasurement
from ddl_torch.tasks.image.noise_estimation import estimate_noise
from ddl_torch.tasks.image.sr import SrMeasurement, SuperResolution
from ddl_torch.tasks.measurement import FAMILY_NAMES, IMAGE_FAMILIES, Example, Measurement
from ddl_torch.tasks.mri.measurement import MriMeasurement
from ddl_torch.tasks.mri.simulation import Mri, MriFromCt
from ddl_torch.tasks.registry import TASKS, build_task

__all__ = [
    "FAMILY_NAMES",
    "IMAGE_FAMILIES",
    "TASKS",
    "CbctSuperResolution",
    "CtFromMri",
    "CtMeasurement",
    "CtTask",
    "Deblur",
    "DeblurMeasurement",
    "Denoise",
    "DenoiseMeasurement",
    "Example",
    "FewViewCt",
    "Inpaint",
    "InpaintMeasurement",
    "LimitedAngleCt",
    "LowDoseCt",
    "Measurement",
    "Mri",
    "MriFromCt",
    "MriMeasurement",
    "Seed",
    "SrMeasurement",
    "SuperResolution",
    "Task",
    "build_task",
    "estimate_noise",
]
