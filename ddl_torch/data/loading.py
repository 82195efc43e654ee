"""Read directories of scans and group their slices by subject."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

import numpy as np

from ddl_torch._utils.console import print_status
from ddl_torch.data.cbct import store_cbct
from ddl_torch.data.input_warnings import InputWarnings
from ddl_torch.data.kspace import open_raw_scans, store_raw_scan
from ddl_torch.data.settings import DataSettings, parse_paths
from ddl_torch.data.slice_store import Slice, SliceStore, Subject
from ddl_torch.errors import InputError
from ddl_torch.io import Scan, find_scans
from ddl_torch.io.scan import MAX_CONTIGUOUS_SPACING_MM
from ddl_torch.messages import WarningMessage
from ddl_torch.preprocessing.cbct_classification import classify_origin
from ddl_torch.preprocessing.intensity_window import Window, find_window
from ddl_torch.preprocessing.subject_identification import infer_subject_names, is_annotation
from ddl_torch.tasks import CbctSuperResolution, Task

_MIN_IMAGE_SIZE = 24


def read_subjects(
    settings: DataSettings, task: Task, store: SliceStore, seed: int
) -> tuple[list[Subject], list[Subject], list[str], list[WarningMessage]]:
    """Decode the scans of `data.path` and `data.test_path`, and group them by subject.

    Args:
        settings: The paths and the reading options.
        task: The task, which selects the modality and any guides.
        store: The destination of the decoded slices.
        seed: The seed of virtual CBCT simulation.

    Returns:
        The subjects of `path`, the subjects of `test_path`, remarks that contain no names or paths,
        and warnings that name files.

    Raises:
        InputError: A path is in both settings, has no usable slice, or mixes images and k-space.
    """
    data_roots, test_roots = parse_paths(settings.path), parse_paths(settings.test_path)
    for root in set(data_roots) & set(test_roots):
        raise InputError(f"{root} is in both data.path and the test data.")
    exclusion_counts: Counter[str] = Counter()
    image_scans, kspace_scans, warnings = [], [], InputWarnings()
    for root in data_roots + test_roots:
        scans = open_raw_scans(root, settings) if task.family == "mri" and not task.guided else []
        kspace_scans += [(scan, root) for scan in scans]
        image_scans += (
            []
            if scans
            else [(scan, root) for scan in _find_usable_scans(root, exclusion_counts, warnings)]
        )
    # All scans are named together, so that a patient is recognised across directories.
    headers = [(scan.header, root) for scan, root in kspace_scans]
    names = infer_subject_names(image_scans + headers, settings.subject_pattern)
    names, kspace_names = names[: len(image_scans)], names[len(image_scans) :]
    windows = [find_window(scan, settings.units) for scan, _ in image_scans]
    # Paired data hold both modalities. A task uses only its modality, if any scan has it.
    family = task.family
    modality_matches = [
        family not in ("ct", "mri") or w.hounsfield == (family == "ct") for w in windows
    ]
    remarks: list[str] = []
    if image_scans and not any(modality_matches):
        modality_matches = [True] * len(image_scans)
        if family == "ct":
            text = "No scan is in HU; each one's range was taken as -1000 to 1000 HU."
            remarks.append(WarningMessage(text))

    if task.depth > 1 and not all(scan.is_contiguous for scan, _ in image_scans):
        remarks.append(
            WarningMessage(
                "Some scans are single slices, or have slices over "
                f"{MAX_CONTIGUOUS_SPACING_MM:g} mm apart. They "
                "were stacked as volumes all the same, which misleads methods that use neighbours."
            )
        )
    other_scans_by_subject = defaultdict(list)
    for (scan, _), name, window, is_task_modality in zip(
        image_scans, names, windows, modality_matches, strict=True
    ):
        if not is_task_modality:
            other_scans_by_subject[name].append((scan, window))

    groups: tuple[dict[str, Subject], ...] = {}, {}
    for (scan, root), name, window, is_task_modality in zip(
        image_scans, names, windows, modality_matches, strict=True
    ):
        if isinstance(task, CbctSuperResolution):
            origin, reason = classify_origin(scan, root, window, task.source, settings.cbct_pattern)
            print_status(f"{scan.path}: {origin or 'left out'}, as {reason}")
            if origin is None:
                exclusion_counts["scans of another modality"] += 1
                continue
            subject = groups[root in test_roots].setdefault(name, Subject(name, []))
            scan_index = len(subject.paths)
            slices = store_cbct(scan, window, origin, task, store, scan_index, seed)
        elif is_task_modality:
            guide_modality = "MR" if family == "ct" else "CT"
            guides = (
                _read_guide_slices(scan, other_scans_by_subject[name], guide_modality)
                if task.guided
                else None
            )
            subject = groups[root in test_roots].setdefault(name, Subject(name, []))
            slices = _store_scan(scan, window, settings, store, len(subject.paths), guides)
        else:
            if task.guided:
                warnings.add_notes(scan)
            else:
                exclusion_counts["scans of another modality"] += 1
            continue
        _add_scan(subject, scan, slices)
        warnings.add_reference(scan, root, slices)
    for (kspace_scan, root), name in zip(kspace_scans, kspace_names, strict=True):
        subject = groups[root in test_roots].setdefault(name, Subject(name, []))
        _add_scan(
            subject, kspace_scan.header, store_raw_scan(kspace_scan, store, len(subject.paths))
        )
        warnings.add_notes(kspace_scan.header)
    subjects, test_subjects = ([s for s in group.values() if s.slices] for group in groups)
    for roots, group in ((data_roots, subjects), (test_roots, test_subjects)):
        if roots and not group:
            raise InputError(f"{roots[0]}: every slice is empty, or of another modality.")
        _require_one_kind(group)
    if kspace_scans:
        remarks.append("Raw files keep their own coils, noise and matrix, whatever the task says.")
    exclusion_counts["empty slices"] = store.empty_slice_count
    if counts := "; ".join(
        f"{category} ({count})" for category, count in exclusion_counts.items() if count
    ):
        remarks.append(f"Left out: {counts}.")
    summaries, file_warnings = warnings.build_messages()
    return subjects, test_subjects, remarks + summaries, file_warnings


def _require_one_kind(subjects: list[Subject]) -> None:
    descriptions = {"image": "an image", "kspace": "fully sampled", "undersampled": "undersampled"}
    path_by_kind = {
        slice_record.kind: s.paths[slice_record.scan] for s in subjects for slice_record in s.slices
    }
    if len(path_by_kind) > 1:
        listing = " and ".join(
            f"{path} is {descriptions[kind]}" for kind, path in path_by_kind.items()
        )
        raise InputError(f"{listing}; keep one kind in data.path, and one in data.test_path.")


def _find_usable_scans(
    root: Path, exclusion_counts: Counter[str], warnings: InputWarnings
) -> list[Scan]:
    discovery, usable_scans = find_scans(root), []
    warnings.add_skipped(path for path, _ in discovery.skipped)
    exclusion_counts["files that ddl inspect lists as skipped"] += len(discovery.skipped)
    for scan in discovery.scans:
        if is_annotation(scan, root):
            exclusion_counts["masks and segmentations"] += 1
        elif min(scan.shape[1:]) < _MIN_IMAGE_SIZE:
            exclusion_counts[f"images under {_MIN_IMAGE_SIZE} pixels a side"] += 1
        else:
            usable_scans.append(scan)
    if not usable_scans:
        raise InputError(
            f"{root} holds only masks, or images under {_MIN_IMAGE_SIZE} pixels a side."
        )
    return usable_scans


def _read_guide_slices(
    scan: Scan, candidates: list[tuple[Scan, Window]], modality: str
) -> Iterator[np.ndarray]:
    """Return the windowed slices of the only candidate scan on the grid of `scan`."""
    registered = [
        (guide, window)
        for guide, window in candidates
        if (guide.slices_per_volume, guide.shape[1:]) == (scan.slices_per_volume, scan.shape[1:])
        and np.allclose(guide.affine, scan.affine, atol=min(scan.spacing_mm) / 2, rtol=0)
    ]
    if len(registered) != 1:
        raise InputError(
            f"{scan.path}: this task needs one {modality} scan on the same grid, and "
            f"{len(registered)} of the subject's {len(candidates)} are; keep one, registered to it."
        )
    guide, window = registered[0]
    if guide.volumes == scan.volumes:
        return map(window.apply_clamped, guide.slices())
    # Otherwise the guide's first volume serves every volume of `scan`.
    length = scan.slices_per_volume
    repeated = chain.from_iterable(islice(guide.slices(), length) for _ in range(scan.volumes))
    return map(window.apply_clamped, repeated)


def _add_scan(subject: Subject, scan: Scan, slices: list[Slice]) -> None:
    if scan.volumes > 1:
        slices = [
            replace(slice_record, volume_length=scan.slices_per_volume) for slice_record in slices
        ]
    subject.slices += slices
    subject.paths.append(scan.path)
    subject.files += scan.files


def _store_scan(
    scan: Scan,
    window: Window,
    settings: DataSettings,
    store: SliceStore,
    scan_index: int,
    guides: Iterator[np.ndarray] | None,
) -> list[Slice]:
    images = scan.slices()
    if settings.studio_luma and scan.units == "grey":
        images = (np.round(16 + image * (219 / 255)) for image in images)
    return store.add_scan(images, window, scan.field_mm, scan_index, guides)
