"""Real and virtual cone-beam scans as training and test data."""

from dataclasses import replace
from itertools import islice

import numpy as np

from ddl_torch.data.slice_store import Slice, SliceStore, Subject
from ddl_torch.io import Scan
from ddl_torch.io.image.quantisation import has_integer_values
from ddl_torch.preprocessing.cbct_classification import Origin, attach_volume, simulate_virtual_cbct
from ddl_torch.preprocessing.intensity_window import Window, compute_min_max_window
from ddl_torch.tasks import CbctSuperResolution

_FLOAT_LEVEL_COUNT = 4095  # values that 16-bit integers cannot hold are stored in 12 bits


def store_cbct(
    scan: Scan,
    window: Window,
    origin: Origin,
    task: CbctSuperResolution,
    store: SliceStore,
    scan_index: int,
    seed: int,
) -> list[Slice]:
    """Add a scan to the store for `cbct_sr`, simulating it first if it is virtual CBCT.

    A virtual slice has the digest of its CT slice, so that leak checks still detect the source.

    Args:
        scan: The CT or CBCT scan.
        window: The scan's intensity window.
        origin: The scan's classification.
        task: The simulation and normalisation settings.
        store: The destination.
        scan_index: The index of the scan within its subject.
        seed: The seed of the simulation.

    Returns:
        The non-empty slices, with `origin` and `levels` set.
    """
    cbct_scan = (
        _simulate_each_volume(scan, window, task, seed) if origin == "virtual CBCT" else scan
    )
    output_window = compute_min_max_window(cbct_scan, window) if task.min_max else window
    slices, is_integer_valued = [], True
    simulated_slices = None if cbct_scan is scan else cbct_scan.slices()
    for index, raw in enumerate(scan.slices()):
        image = next(simulated_slices) if simulated_slices else raw
        is_integer_valued &= window.hounsfield or has_integer_values(image)
        stored = np.ascontiguousarray(output_window.apply_clamped(image), np.float32)
        slices += store.add_slice(
            stored, window.apply_clamped(image), raw, scan.field_mm, scan_index, index
        )
    levels = (
        output_window.span
        if is_integer_valued and output_window.span < 2**16
        else _FLOAT_LEVEL_COUNT
    )
    return [replace(slice_record, origin=origin, levels=levels) for slice_record in slices]


def _simulate_each_volume(scan: Scan, window: Window, task: CbctSuperResolution, seed: int) -> Scan:
    """Return the virtual CBCT of `scan`, in which no ray crosses from one volume into another."""
    if scan.volumes == 1:
        return simulate_virtual_cbct(scan, window, task, seed)
    length, slices = scan.slices_per_volume, scan.slices()
    header = replace(scan, shape=(length, *scan.shape[1:]), volumes=1, volume_metadata=())
    simulated: list[np.ndarray] = []
    for _ in range(scan.volumes):
        volume = attach_volume(header, np.stack(list(islice(slices, length))))
        simulated += simulate_virtual_cbct(volume, window, task, seed).slices()
    return attach_volume(replace(scan, units="HU"), np.stack(simulated))


def build_cbct_remarks(task: CbctSuperResolution, test_subjects: list[Subject]) -> list[str]:
    """Return the report's notes on how to interpret `cbct_sr` scores.

    Args:
        task: The task that was scored.
        test_subjects: The subjects that it was scored on.
    """
    slice_records = [slice_record for subject in test_subjects for slice_record in subject.slices]
    remarks = ["Every method restores from the shrunk slice rounded to integers, as it is stored."]
    if task.min_max:
        peak_range = dict.fromkeys(
            f"{select_extreme(p.levels or 0 for p in slice_records):,.0f}"
            for select_extreme in (min, max)
        )
        remarks.append(
            "The peak of PSNR and SSIM is each volume's maximum less its minimum, here "
            f"{' to '.join(peak_range)} grey levels. One piece of metal raises it, and every "
            "PSNR too."
        )
    origins = {slice_record.origin for slice_record in slice_records}
    if "plain CT" in origins:
        remarks.append("Plain CT is CT that could not be projected, and is used as it is.")
    missing = sorted({"real CBCT", "virtual CBCT"} - origins)
    return remarks + [f"No test subject has {origin}." for origin in missing]
