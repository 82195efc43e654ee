"""Mask files, in which non-zero marks a missing pixel."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import repeat
from pathlib import Path

import numpy as np

from ddl_torch.errors import InputError
from ddl_torch.io import Scan, check_output, read_scan, write_atomically, write_scan
from ddl_torch.io.files.output_validation import require_file_suffix
from ddl_torch.messages import WarningMessage
from ddl_torch.preprocessing.reorientation import reorient_scan, repeat_scan

_MASK_SUFFIXES = (".png", ".tif", ".tiff", ".npy", ".nii", ".nii.gz")


class InpaintingMask:
    """A mask file with one slice for all slices, one volume for all volumes, or the scan's shape.

    Attributes:
        slice_count: Number of slices in the scan, over all volumes.
        mask: The mask, reoriented to the scan's axes. Non-zero marks a missing pixel.
        notes: Messages for the user.
    """

    def __init__(self, path: Path, scan: Scan) -> None:
        """Read and validate the mask.

        Args:
            path: The mask file.
            scan: The image to inpaint.

        Raises:
            InputError: If the shapes do not match, or every pixel is marked as missing.
        """
        self.slice_count = scan.shape[0]
        self.mask, self.notes = _align_mask(read_scan(path, suggest_series=False), scan)
        if self.mask.shape == (scan.slices_per_volume, *scan.shape[1:]) and self.mask.shape[0] > 1:
            self.mask = repeat_scan(self.mask, scan.volumes)
        if self.mask.shape not in (scan.shape, (1, *scan.shape[1:])):
            actual, expected = (
                " x ".join(map(str, (*(s.stack_shape or (1,)), *s.shape[1:])))
                for s in (self.mask, scan)
            )
            raise InputError(
                f"{path} has {actual} pixels, but the image {expected}; "
                "a mask has the image's shape, or that of one volume or one slice."
            )
        missing_fractions = np.array([1 - known.mean() for known in self.iterate_known_masks()])
        if missing_fractions.min() == 1:
            raise InputError(f"{path} marks every pixel as missing; make the known ones zero.")
        self.notes.insert(
            0, f"the mask marks {missing_fractions.mean():.1%} of the pixels as missing"
        )
        if empty_slice_count := int((missing_fractions == 1).sum()):
            message = (
                f"slices without any known pixel, which are filled poorly: {empty_slice_count}"
            )
            self.notes.append(WarningMessage(message))

    def iterate_known_masks(self) -> Iterator[np.ndarray]:
        """Read the mask of each slice of the scan.

        Returns:
            An iterator of boolean (rows, columns) arrays, True at known pixels.
        """
        planes = (plane == 0 for plane in self.mask.slices())
        if self.mask.shape[0] > 1:
            return planes
        (plane,) = planes  # Exhausting the reader verifies the file's checksum.
        return repeat(plane, self.slice_count)


def _align_mask(mask: Scan, scan: Scan) -> tuple[Scan, list[str]]:
    """Return the mask in the scan's axis order, which editors may have changed, and notes.

    A mask whose centre is over one voxel from the scan's has a placeholder affine, and is left
    as stored.
    """
    if not (mask.orientation_known and scan.orientation_known):
        return mask, []
    offset_voxels = (
        np.linalg.solve(scan.directions, mask.centre_mm - scan.centre_mm) / scan.spacing_mm
    )
    is_displaced = np.abs(offset_voxels[int(mask.slices_per_volume == 1) :]).max() > 1
    if is_displaced and mask.position_known and scan.position_known:
        message = "the mask's header puts it elsewhere than the image; it is applied as stored"
        return mask, [WarningMessage(message)]
    note = "the mask's axes are reordered or reversed, so that it lies as the image does"
    aligned = reorient_scan(mask, scan.directions, note)
    return aligned, [note] * (aligned is not mask)


@contextmanager
def write_mask_on_success(path: Path, scan: Scan, known: np.ndarray) -> Iterator[None]:
    """Write a one-slice mask file, which appears only if the `with` block succeeds.

    Args:
        path: The new mask file.
        scan: The image, whose geometry the mask copies.
        known: Boolean (rows, columns), True at known pixels, for every slice of `scan`.
    """
    header = replace(
        scan,
        shape=(1, *scan.shape[1:]),
        units="grey",
        modality=None,
        offsets=None,
        volumes=1,
        volume_metadata=(),
        channels=1,
        icc_profile=None,
    )
    require_file_suffix(path, _MASK_SUFFIXES)
    check_output(path, header)
    with write_atomically(path) as temporary_path:
        write_scan(
            temporary_path, header, [255.0 * ~known], description="non-zero marks missing pixels"
        )
        yield
