"""Options for the reconstruction of raw MRI data."""

import math
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np

from ddl_torch.errors import InputError


@dataclass(frozen=True, kw_only=True)
class KspaceOptions:
    """How to process k-space, and what to write beside the image.

    Attributes:
        oversampling: The readout's factor, or those of (y, x). It overrides a header.
        voxel_mm: The spacing along (slice, y, x), or one value for all, where the file has none.
        coils: The number of virtual coils to compress to. By default 16, if there are more.
        sets: The number of sets of coil maps. By default two where the object is folded over, and
            else one.
        keep_kspace: Whether to disable the replacement of spikes, and the padding and shift of a
            plain array.
        complex: Whether to keep the image's phase, in a .npy or .cfl output.
        maps: A .npy or .cfl file to write the coil maps to.
        g_factor: A file to write SENSE's noise amplification to.
    """

    oversampling: float | tuple[float, float] | None = None
    voxel_mm: float | tuple[float, float, float] | None = None
    coils: int | None = None
    sets: int | None = None
    keep_kspace: bool = False
    complex: bool = False
    maps: str | Path | None = None
    g_factor: str | Path | None = None

    def __post_init__(self) -> None:
        sizes = np.ravel(1 if self.voxel_mm is None else self.voxel_mm)
        if len(sizes) not in (1, 3) or not all(0 < size < math.inf for size in sizes):
            raise InputError("--voxel-mm takes one positive size, or three as slice,y,x.")
        if self.coils is not None and self.coils < 1:
            raise InputError(f"--coils {self.coils} must be at least 1.")
        if self.sets is not None and not 1 <= self.sets <= 4:
            raise InputError(f"--sets {self.sets} must be from 1 to 4.")

    def list_flags(self) -> list[str]:
        """Return the command-line flags of the options that differ from their defaults."""
        names = (field.name for field in fields(self) if getattr(self, field.name) != field.default)
        return ["--" + name.replace("_", "-") for name in names]
