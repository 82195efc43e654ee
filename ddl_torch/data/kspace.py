"""Raw MRI files as training and test data."""

from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ddl_torch.data.settings import DataSettings
from ddl_torch.data.slice_store import Kind, Slice, SliceStore
from ddl_torch.errors import InputError
from ddl_torch.io import RawScan, find_kspace, open_kspace
from ddl_torch.io.mri.spikes import SpikeFilter
from ddl_torch.operators import centred_ifft
from ddl_torch.tasks.mri.coil_compression import CoilCompression
from ddl_torch.tasks.mri.coils import root_sum_of_squares
from ddl_torch.tasks.mri.sampling_masks import infer_sampling_mask
from ddl_torch.tasks.mri.self_supervision import is_undersampled


def open_raw_scans(root: Path, settings: DataSettings) -> list[RawScan]:
    """Open the raw MRI files in a directory, with their spikes filtered out.

    Args:
        root: A file or a directory.
        settings: The `axes`, `key` and `oversampling` of the files.

    Returns:
        The scans, or none if DICOM, NIfTI or NumPy images outnumber them.

    Raises:
        InputError: If there are both raw files and, at most as many, images.
    """
    axes = ",".join(settings.axes) if isinstance(settings.axes, list) else settings.axes
    oversampling: Any = settings.oversampling  # The reader checks its length.
    paths, images = find_kspace(root, axes=axes, key=settings.key)
    if images:
        raise InputError(
            f"{root} holds both raw files and images, such as {images[0].name}; move one kind "
            "away, or list the files in data.path."
        )
    scans = (
        open_kspace(path, axes=axes, key=settings.key, oversampling=oversampling) for path in paths
    )
    return list(map(_filter_spikes, scans))


def _filter_spikes(scan: RawScan) -> RawScan:
    """Read the scan once. If it has spikes, return it without them, and with a warning."""
    spike_filter = SpikeFilter(scan)
    deque(spike_filter.slices(), maxlen=0)
    if not spike_filter.spike_count:
        return scan
    header = replace(scan.header, notes=(*scan.notes, *spike_filter.create_messages()))
    return replace(scan, header=header, reader=spike_filter.slices)


def store_raw_scan(scan: RawScan, store: SliceStore, scan_index: int) -> list[Slice]:
    """Whiten and compress each slice, scale it, and add it to a store.

    Args:
        scan: The raw data. They are scaled so that their images range from 0 to about 1.
        store: The store to add to.
        scan_index: The scan's index, which each record keeps.

    Returns:
        The records of the slices that the store kept.
    """
    intensity_samples = [
        _compute_rss_image(kspace).flatten()[::7].clone()
        for kspace, _ in _read_compressed_slices(scan)
    ]
    span = float(np.percentile(torch.cat(intensity_samples), 99.9)) or 1.0
    slices = []
    for index, (kspace, raw) in enumerate(_read_compressed_slices(scan)):
        kspace = kspace / span
        kind: Kind = (
            "undersampled" if is_undersampled(infer_sampling_mask(kspace[None])) else "kspace"
        )
        location = scan.header.field_mm, scan_index, index
        slices += store.add_slice(
            kspace.numpy(), _compute_rss_image(kspace).numpy(), raw, *location, kind=kind
        )
    return slices


def _read_compressed_slices(scan: RawScan) -> Iterator[tuple[Tensor, np.ndarray]]:
    for raw, reference in scan.slices():
        if reference is not None:
            raise InputError(
                f"{scan.header.path} is calibrated by a separate scan, which only ddl infer uses; "
                "train and compare need the calibration lines among the image's own."
            )
        if not raw.imag.any() and raw.real.min() >= 0 and raw.any():
            raise InputError(
                f"{scan.header.path} holds magnitude images, not k-space; move it away."
            )
        # A task's masks drop columns, which must be phase-encoding lines.
        kspace = torch.from_numpy(raw.swapaxes(1, 2) if scan.readout == 1 else raw)
        yield CoilCompression.from_kspace(kspace, scan.noise_covariance)(kspace), raw


def _compute_rss_image(kspace: Tensor) -> Tensor:
    return root_sum_of_squares(centred_ifft(kspace))[0]
