"""The conversion between a scan's geometry and the qform, sform and pixdim of a NIfTI header."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from nibabel.spatialimages import HeaderDataError

from ddl_torch.io.scan import LPS_TO_RAS, NiftiSpace, Scan

_MM_PER_UNIT = {"meter": 1000.0, "micron": 0.001}
_SECONDS_PER_UNIT = {"sec": 1.0, "msec": 1e-3, "usec": 1e-6}
_MIN_SPACING_MM = 1e-9  # far below any physical resolution
_UNKNOWN, _SCANNER, _ALIGNED = 0, 1, 2  # values of qform_code and sform_code


def read_geometry(header: Any, scan: Scan) -> Scan:
    """Return a scan with the geometry of a NIfTI header. The sform has priority over the qform.

    Args:
        header: The nibabel header.
        scan: The scan of the same file, with its shape and its number of volumes.

    Raises:
        ValueError: The affine is singular or not finite.
    """
    length_unit, outer_unit = header.get_xyzt_units()
    to_mm = np.diag([*[_MM_PER_UNIT.get(length_unit, 1.0)] * 3, 1.0])
    zooms = np.abs(header["pixdim"][1:4]).astype(float)
    is_oriented = bool(header["sform_code"] or header["qform_code"])
    affine = to_mm @ (header.get_best_affine() if is_oriented else LPS_TO_RAS * [*zooms, 1])
    steps = (LPS_TO_RAS @ affine)[:3, 2::-1]
    normal = np.cross(steps[:, 2], steps[:, 1])
    normal /= np.linalg.norm(normal)
    if scan.slices_per_volume == 1 and not steps[:, 0].any():
        steps[:, 0] = normal
    spacing = (float(abs(normal @ steps[:, 0])), *map(float, np.linalg.norm(steps[:, 1:], axis=0)))
    if not (np.isfinite(affine).all() and min(spacing) > _MIN_SPACING_MM):
        raise ValueError("its affine is singular or not finite")

    outer_step = float(header["pixdim"][4])
    if scan.volumes == 1 or not 0 < outer_step < np.inf:
        outer_step, outer_unit = 1.0, "unknown"
    scan = replace(
        scan,
        spacing_mm=(spacing[0], spacing[1], spacing[2]),
        origin=(LPS_TO_RAS @ affine)[:3, 3],
        directions=steps / spacing,
        # This combination is what libraries write for an array without any geometry.
        spacing_known=is_oriented or length_unit != "unknown" or bool((zooms != 1).any()),
        orientation_known=is_oriented,
        position_known=is_oriented,
        time_step_s=outer_step * _SECONDS_PER_UNIT.get(outer_unit, 0) or None,
    )
    qform_code, to_qform = _UNKNOWN, np.eye(4)
    with suppress(ValueError, HeaderDataError):  # An invalid qform beside a valid sform is dropped.
        if header["qform_code"] and np.isfinite(qform := to_mm @ header.get_qform()).all():
            qform_code, to_qform = int(header["qform_code"]), qform @ np.linalg.inv(scan.affine)
    space = NiftiSpace(
        sform_code=int(header["sform_code"]),
        qform_code=qform_code,
        to_qform=to_qform,
        outer_step=outer_step,
        outer_unit=outer_unit,
    )
    return replace(scan, nifti_space=space)


def write_geometry(header: Any, scan: Scan) -> None:
    """Set the qform, the sform, their codes, pixdim and the units of a NIfTI header.

    Args:
        header: A nibabel header whose shape is set. It is modified in place.
        scan: The scan whose geometry is stored.
    """
    # NIfTI cannot mark the origin alone as unknown; "aligned" does not claim scanner coordinates.
    code = _SCANNER if scan.position_known and scan.spacing_known else _ALIGNED
    space = scan.nifti_space or NiftiSpace(
        sform_code=code,
        qform_code=code,
        to_qform=np.eye(4),
        outer_step=scan.time_step_s or 1.0,
        outer_unit="sec" if scan.time_step_s else "unknown",
    )
    zooms = scan.spacing_mm[::-1]
    if scan.orientation_known:
        # A quaternion holds no shear. The qform of a NIfTI source is free of it already.
        has_source_qform = scan.nifti_space is not None and space.qform_code != _UNKNOWN
        unsheared = replace(scan, directions=scan.orthogonal_directions).affine
        header.set_qform(
            space.to_qform @ scan.affine if has_source_qform else unsheared, space.qform_code
        )
        # The direction from one slice to the next has no meaning for a single slice.
        is_single_slice = scan.slices_per_volume == 1 and not has_source_qform
        header.set_sform(unsheared if is_single_slice else scan.affine, space.sform_code)
        zooms = header.get_zooms()[:3]
    header.set_zooms((*zooms, *[space.outer_step] * (scan.volumes > 1)))
    header.set_xyzt_units(
        "mm" if scan.spacing_known else "unknown", space.outer_unit if scan.volumes > 1 else None
    )
