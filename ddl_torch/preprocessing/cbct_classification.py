"""Classify scans as real cone-beam CT or CT, and simulate virtual CBCT from CT volumes."""

import hashlib
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
import torch

from ddl_torch.io import Scan
from ddl_torch.preprocessing.intensity_window import Window
from ddl_torch.preprocessing.subject_identification import compile_word_pattern
from ddl_torch.tasks import CbctSuperResolution

Origin = Literal["virtual CBCT", "real CBCT", "plain CT"]

_CBCT_PATTERN, _CT_PATTERN = (
    compile_word_pattern(r"cbct\d*|cb\d+|cone[-_ ]?beam"),
    compile_word_pattern(r"ct\d*"),
)
_MR_PATTERN = compile_word_pattern("mri?|t[12]w?|flair")
# Dental scanners have cubic voxels of 0.075 to 0.4 mm; fan-beam CT has thicker slices.
_MAX_DENTAL_SPACING_MM = 0.41


def classify_origin(
    scan: Scan, root: Path, window: Window, source: str, pattern: str | None = None
) -> tuple[Origin | None, str]:
    """Classify a scan for `cbct_sr` by its header, path, units and spacing.

    Args:
        scan: The scan to classify.
        root: The data path under which it was found. Directories above it are ignored.
        window: The scan's intensity window.
        source: `task.source`: `auto`, `ct` or `cbct`.
        pattern: A regular expression that matches the paths of real CBCT, and no others.

    Returns:
        The origin, or None for another modality; and the reason, for display.
    """
    names = _list_path_names(scan, root)
    if scan.modality in ("MR", "PT", "NM", "US") or (
        source == "auto" and not window.hounsfield and _MR_PATTERN.search(names[0])
    ):
        return None, "it is of another modality"
    if pattern is not None:
        matches = re.search(pattern, "/".join(reversed(names)))
        evidence = "data.cbct_pattern matches it" if matches else None
    elif source == "auto":
        evidence = _find_cbct_evidence(scan, names, window)
    else:
        evidence = "source=cbct is set" if source == "cbct" else None
    if evidence:
        return "real CBCT", evidence
    if not window.hounsfield:
        return "plain CT", "its values are not HU, so it cannot be projected"
    if not scan.is_contiguous or scan.unevenness_mm:
        return "plain CT", "its slices do not form an even volume, so it cannot be projected"
    return "virtual CBCT", "it is taken as a CT volume"


def _list_path_names(scan: Scan, root: Path) -> list[str]:
    """Return the scan's name, followed by those of its parent directories up to `root`."""
    root_directory = root.absolute().parent if root.is_file() else root.absolute()
    path = scan.path.absolute()
    return [part.name for part in (path, *path.parents) if part.is_relative_to(root_directory)] or [
        path.name
    ]


def _find_cbct_evidence(scan: Scan, names: list[str], window: Window) -> str | None:
    labels = [frame.label for frame in scan.frames[:1]]
    if any(_CBCT_PATTERN.search(text) for text in (*scan.notes, *labels)):
        return "its header indicates CBCT"
    # The innermost name that matches exactly one of the two patterns decides.
    for name in names:
        if bool(_CBCT_PATTERN.search(name)) != bool(_CT_PATTERN.search(name)):
            if _CBCT_PATTERN.search(name):
                return "its file or directory name indicates CBCT"
            break
    if not window.hounsfield:
        return "its values are not HU"
    if (
        scan.spacing_known
        and scan.slices_per_volume > 1
        and max(scan.spacing_mm) < _MAX_DENTAL_SPACING_MM
    ):
        return "its voxels are as small as a dental scanner's"
    return None


def simulate_virtual_cbct(
    scan: Scan, window: Window, task: CbctSuperResolution, seed: object
) -> Scan:
    """Simulate a cone-beam scan of each volume of a CT scan.

    Args:
        scan: The CT scan.
        window: Its Hounsfield window.
        task: The geometry and dose of the simulation.
        seed: Any value with a stable `repr`. It is combined with a hash of each volume.

    Returns:
        A scan on the same grid, in integer HU of at least -1000, as scanners store it.
    """
    values = np.stack([window.apply_clamped(image) for image in scan.slices()])
    pixel_mm = scan.field_mm / max(scan.shape[1:])
    for volume in np.split(values, scan.volumes):
        key = seed, hashlib.sha256(volume[len(volume) // 2].tobytes()).hexdigest()
        image = task.simulate_cbct(torch.from_numpy(volume), pixel_mm, scan.spacing_mm[0], key)
        np.rint(window.denormalise(image.clamp_(min=0).numpy()), out=volume)
    return attach_volume(replace(scan, units="HU"), values)


def attach_volume(header: Scan, volume: np.ndarray) -> Scan:
    """Return a copy of a scan that reads its slices from an array.

    Args:
        header: The scan that supplies the metadata.
        volume: The pixel values, (slices, H, W).
    """
    return replace(header, reader=partial(_copy_slices, volume))


def _copy_slices(volume: np.ndarray, *, finite: bool) -> Iterator[np.ndarray]:
    return map(np.copy, volume)
