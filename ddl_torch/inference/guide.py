"""Prepare an MR scan as the guide of a CT reconstruction, or a CT scan as that of an MR one."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ddl_torch.errors import InputError
from ddl_torch.io import Scan
from ddl_torch.operators import resize
from ddl_torch.preprocessing.intensity_window import find_window
from ddl_torch.preprocessing.reorientation import reorient_scan, repeat_scan
from ddl_torch.tasks.base import pad_to_square

GUIDE_REORIENTED_NOTE = (
    "the guide's axes are reordered or reversed, so that it lies as the result does"
)


def align_guide(guide: Scan, result: Scan) -> Scan:
    """Validate a guide scan, and reorient it to the axis order of the result.

    Args:
        guide: A CT scan if the result is MR, and an MR scan otherwise.
        result: Header of the reconstruction.

    Returns:
        The reoriented guide. A single volume is repeated for every volume of `result`.

    Raises:
        InputError: If the guide has the wrong modality, volume count or slice count, or its
            field of view differs from the result's by more than 2%.
    """
    expects_ct_guide = result.modality == "MR"
    if find_window(guide).hounsfield != expects_ct_guide:
        actual_units, expected_modality = (
            ("not in HU", "CT") if expects_ct_guide else ("in HU", "MR")
        )
        raise InputError(
            f"{guide.path} is {actual_units}; --guide takes the subject's {expected_modality} scan."
        )
    if guide.orientation_known and result.orientation_known:
        guide = reorient_scan(guide, result.directions, GUIDE_REORIENTED_NOTE)
    if guide.volumes not in (1, result.volumes):
        raise InputError(
            f"{guide.path} has {guide.volumes} volumes, and the result {result.volumes}; "
            "save the one volume that is to guide it."
        )
    has_spacing = guide.spacing_known and result.spacing_known
    has_same_field = math.isclose(guide.field_mm, result.field_mm, rel_tol=0.02)
    if guide.slices_per_volume != result.slices_per_volume or (has_spacing and not has_same_field):
        raise InputError(
            f"{guide.path} has {guide.slices_per_volume} slices {guide.field_mm:.4g} mm wide, and "
            f"the result {result.slices_per_volume} of {result.field_mm:.4g} mm; "
            "register and resample it."
        )
    return repeat_scan(guide, result.volumes // guide.volumes)


def iterate_guide_slices(guide: Scan, size: tuple[int, ...]) -> Iterator[Tensor]:
    """Read the guide's slices, resized to the reconstruction grid.

    For a square grid, each slice is first padded to a square, as in training.

    Args:
        guide: The result of `align_guide`.
        size: The grid's (rows, columns).

    Yields:
        One slice, (1, 1, rows, columns), with values from 0 to about 1.
    """
    window = find_window(guide)
    for values in guide.slices():
        image = torch.from_numpy(window.apply_clamped(values))[None, None]
        yield resize(pad_to_square(image) if size[0] == size[1] else image, size).clamp(min=0)
