"""Self-supervision for scans without a full reference, by holding out measured samples.

This is the split of SSDU (Yaman et al. 2020).
"""

import math
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ddl_torch.operators import Sense, crop_or_pad
from ddl_torch.tasks.base import create_generator
from ddl_torch.tasks.measurement import Example, replace_zeros_with_one
from ddl_torch.tasks.mri.calibration import find_acs_size
from ddl_torch.tasks.mri.measurement import MriMeasurement

HELD_OUT_FRACTION = 0.1


class SelfSupervisedExample(Example):
    """An example without a reference. `target` is the zero-filled image, for display only.

    Attributes:
        held_out: The samples withheld from the method, on which it is scored.
    """

    held_out: MriMeasurement


def is_undersampled(mask: Tensor) -> bool:
    """Test for gaps between samples, which partial Fourier and a circular shutter do not have.

    Args:
        mask: (batch, 1, H, W) boolean sampling mask.

    Returns:
        True if over 2% of the central three quarters of each axis lies in gaps.
    """
    # Padding along the edges must not enclose what partial Fourier leaves out.
    middle = crop_or_pad(mask, [length * 3 // 4 for length in mask.shape[2:]])
    gaps = torch.zeros_like(middle)
    for axis in (2, 3):
        before = middle.cumsum(axis)
        gaps |= ~middle & (before > 0) & (before < middle.sum(axis, keepdim=True))
    return bool(gaps.float().mean() > 0.02)


def create_self_supervised_example(kspace: Tensor) -> SelfSupervisedExample:
    """Hold out `HELD_OUT_FRACTION` of the samples of an undersampled scan for scoring.

    The same samples are held out on every call, so that training never sees them either.

    Args:
        kspace: (batch, coils, H, W), with zeros where unmeasured.

    Returns:
        The example, whose measurement lacks the held-out samples.
    """
    full_measurement = MriMeasurement.from_kspace(kspace)
    input_measurement, held_out = split_samples(
        full_measurement, HELD_OUT_FRACTION, create_generator("held out")
    )
    example = SelfSupervisedExample(
        input_measurement, full_measurement.combine_channels(full_measurement.reconstruct_direct())
    )
    example.held_out = held_out
    return example


def split_samples(
    measurement: MriMeasurement, fraction: float, generator: torch.Generator
) -> tuple[MriMeasurement, MriMeasurement]:
    """Split the measured samples at random into two disjoint measurements.

    Lines are held out whole. The ACS region, from which the maps were estimated, is never held out.

    Args:
        measurement: The measurement to split.
        fraction: The fraction of the lines or points outside the ACS region to hold out.
        generator: The source of random numbers.

    Returns:
        The measurement without the held-out samples, and one with only those samples.
    """
    mask = measurement.operator.mask
    held_out_mask = (measurement.data != 0).any(1, keepdim=True)
    for item_held_out, item_mask in zip(held_out_mask[:, 0], mask[:, 0], strict=True):
        item_held_out &= _draw_held_out_mask(
            item_held_out, find_acs_size(item_mask), fraction, generator
        )

    def select_samples(mask: Tensor) -> MriMeasurement:
        operator = Sense(measurement.operator.maps, mask)
        return replace(measurement, data=measurement.data * mask, operator=operator)

    return select_samples(mask & ~held_out_mask), select_samples(held_out_mask)


def compute_held_out_loss(solution: Tensor, held_out: MriMeasurement) -> Tensor:
    """Compute the sum of the relative l2 and l1 residuals; l1 emphasises outer k-space.

    Args:
        solution: (batch, sets, H, W) complex reconstruction.
        held_out: The samples that the reconstruction did not use.

    Returns:
        The scalar mean over the batch.
    """
    residual, data = held_out.compute_residual(solution).flatten(1), held_out.data.flatten(1)
    norm = partial(torch.linalg.vector_norm, dim=1)
    l1, l2 = (norm(residual, order) / replace_zeros_with_one(norm(data, order)) for order in (1, 2))
    return (l1 + l2).mean()


def _draw_held_out_mask(
    measured: Tensor, acs_size: tuple[int, int], fraction: float, generator: torch.Generator
) -> Tensor:
    """Draw `fraction` of the lines, or else of the points, outside the ACS, rounded up."""
    rows, columns = measured.any(1, keepdim=True), measured.any(0, keepdim=True)
    candidates, is_outside_acs = measured, ~crop_or_pad(measured.new_ones(acs_size), measured.shape)
    if measured.sum() > 0.95 * (rows & columns).sum():
        candidates, axis = (
            (rows, 1) if rows.float().mean() < columns.float().mean() else (columns, 0)
        )
        is_outside_acs = is_outside_acs.all(axis, keepdim=True)
    indices = (candidates & is_outside_acs).flatten().nonzero()[:, 0]
    order = torch.randperm(len(indices), generator=generator)[: math.ceil(fraction * len(indices))]
    selected = torch.zeros_like(candidates).flatten()
    return selected.index_fill(0, indices[order.to(indices.device)], True).view_as(candidates)
