"""Test cases, simulated on demand from their seeds, so that only one is in memory at a time."""

from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor

from ddl_torch.data import Slice, Subject, select_evenly_spaced
from ddl_torch.data.lesions import insert_lesion
from ddl_torch.evaluation.evaluate import Case
from ddl_torch.evaluation.results import DISPLAYED_SUBJECT_COUNT
from ddl_torch.experiments.comparison.candidates import EvaluationSet
from ddl_torch.methods.layout import complex_to_channels
from ddl_torch.tasks.base import create_generator


def generate_cases(
    test_set: EvaluationSet, device: torch.device, *, control: bool = False
) -> Iterator[Case]:
    """Simulate the measurement of each test slice.

    Args:
        test_set: The test slices, and the contrast of any lesion to insert.
        device: The device of the measurements.
        control: Whether to replace each guide image with another subject's.

    Yields:
        One case for each slice, in the order of `test_set.data.select_test_slices()`.
    """
    slices = test_set.data.select_test_slices()
    figure_indices = _select_figure_indices(slices.items) if test_set.has_figures else set()
    for index, (subject, slice_record) in enumerate(slices.items):
        batch = (
            test_set.data.build_mismatched_guide_batch(subject, slice_record)
            if control
            else slices[index]
        )
        example, lesion_free = batch.to(device).measure(), None
        if test_set.lesion_contrast:
            example, lesion_free = (
                insert_lesion(batch, test_set.lesion_contrast).to(device).measure(),
                example,
            )
        identifiers = subject.pseudonym, slice_record.scan, slice_record.index
        yield Case(*identifiers, example, index in figure_indices, slice_record.origin, lesion_free)


def compute_fingerprint(case: Case) -> Tensor:
    """Sample a measurement at fixed indices, so that a later run can detect a change in it.

    Args:
        case: The test case.

    Returns:
        Real values on the CPU, (512,), in the units of the measurement.
    """
    values = complex_to_channels(case.example.measurement.data).flatten().cpu()
    return values[torch.randint(len(values), (512,), generator=create_generator("fingerprint"))]


def is_same_fingerprint(first: Tensor, second: Tensor) -> bool:
    """Return whether two fingerprints agree up to rounding, which differs between processors.

    Args:
        first: The stored fingerprint, (512,). The tolerance is 1e-4 of its norm.
        second: The current fingerprint, (512,).
    """
    return bool((first - second).norm() <= 1e-4 * first.norm())


def _select_figure_indices(items: list[tuple[Subject, Slice]]) -> set[int]:
    """Return the indices of the middle slices of a few subjects of each origin."""
    indices: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for index, (subject, slice_record) in enumerate(items):
        indices[slice_record.origin][subject.pseudonym].append(index)
    subjects_per_origin = max(1, DISPLAYED_SUBJECT_COUNT // len(indices))
    return {
        select_evenly_spaced(subject_indices, 1)[0]
        for by_subject in indices.values()
        for subject_indices in select_evenly_spaced([*by_subject.values()], subjects_per_origin)
    }
