"""Sinograms with their geometry, in .npz files."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ddl_torch.io.files.atomic import write_atomically
from ddl_torch.io.files.opening import AnyPath
from ddl_torch.io.files.output_validation import require_file_suffix


@dataclass(frozen=True, eq=False)
class Sinogram:
    """Line integrals and their scan geometry. The fields are the keys of the .npz file.

    Attributes:
        sinogram: Line integrals, float32 (slices, views, bins), or (rows, views, bins) for a cone.
        angles_deg: View angles, (views,).
        detector_mm: The bin pitch.
        pixel_mm: The pixel size of the image.
        size: The (rows, columns) of the image.
        source_to_axis_mm: The distance from the source to the rotation axis.
        source_to_detector_mm: The distance from the source to the detector. Both distances together
            select a fan beam.
        photons: The unattenuated count per ray.
        water_per_mm: The attenuation of water, which converts 1/mm to HU.
        slice_mm: The slice spacing.
        offset_mm: The offset of the detector's centre from the central ray, along the bins.
        row_mm: The pitch of the detector rows. It selects a cone beam.
        row_offset_mm: The offset of the detector's centre from the central ray, along the rows.
        slices: The number of slices in a cone's volume.
        directions: The image axes in patient coordinates, (3, 3), as in `Scan`.
        centre_mm: The position of the volume's centre in patient coordinates, (3,).
    """

    sinogram: np.ndarray
    angles_deg: np.ndarray
    detector_mm: float
    pixel_mm: float
    size: tuple[int, int]
    source_to_axis_mm: float | None = None
    source_to_detector_mm: float | None = None
    photons: float | None = None
    water_per_mm: float | None = None
    slice_mm: float | None = None
    offset_mm: float | None = None
    row_mm: float | None = None
    row_offset_mm: float | None = None
    slices: int | None = None
    directions: np.ndarray | None = None
    centre_mm: np.ndarray | None = None


def write_sinogram(path: AnyPath, sinogram: Sinogram) -> None:
    """Write a sinogram atomically.

    Args:
        path: The output path, which must end in .npz.
        sinogram: The data and geometry. Fields that are None are omitted.
    """
    require_file_suffix(Path(path), (".npz",), " for a sinogram")
    arrays = {key: value for key, value in vars(sinogram).items() if value is not None}
    with write_atomically(path) as temporary_path:
        np.savez(temporary_path, **arrays)
