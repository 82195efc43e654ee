"""The data term of a measurement under each noise model.

Each term is scaled so that its gradient near the solution is about as large as that of least
squares. One regularisation weight therefore suits all of them.
"""

from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from ddl_torch._utils.tensors import sum_per_item
from ddl_torch.errors import InputError
from ddl_torch.solvers import FilteredLeastSquares
from ddl_torch.solvers.likelihoods import (
    AbsoluteError,
    EmissionCounts,
    SquaredError,
    TransmissionCounts,
)
from ddl_torch.solvers.pdhg import Term
from ddl_torch.tasks import CtMeasurement, Measurement
from ddl_torch.tasks.ct.measurement import compute_object_mask
from ddl_torch.tasks.measurement import compute_masked_median, replace_zeros_with_one

NoiseModel = Literal["gaussian", "l1", "poisson", "weighted"]

# A sinogram stores a zero count as the logarithm of half a photon or less.
_ZERO_COUNT_THRESHOLD = 0.51
# The minimum variance, as a fraction of a typical count. It bounds the weight of dark pixels.
_MIN_RELATIVE_VARIANCE = 0.05


def build_data_term(measurement: Measurement, model: NoiseModel | None) -> Term:
    """Build the data-fidelity term for a noise model.

    Args:
        measurement: Data at unit scale.
        model: None selects the measurement's default: count-weighted for CT with a photon count,
            and Gaussian otherwise.

    Raises:
        InputError: If `model` is `poisson` or `weighted`, and the data are not counts.
    """
    default_term = measurement.data_term
    if model == "l1":
        return AbsoluteError(default_term, 2 * measurement.effective_sigma * default_term.norm)
    if model in ("poisson", "weighted"):
        _require_counts(measurement, model)
        if isinstance(measurement, CtMeasurement):
            return default_term if model == "weighted" else _build_transmission_term(measurement)
        counts = measurement.data
        typical_count = replace_zeros_with_one(
            sum_per_item(counts.square()) / replace_zeros_with_one(sum_per_item(counts))
        )
        if model == "poisson":
            return EmissionCounts(default_term, typical_count)
        return SquaredError(
            default_term,
            typical_count
            / _compute_local_mean(measurement).clamp(min=_MIN_RELATIVE_VARIANCE * typical_count),
        )
    if model == "gaussian" and isinstance(default_term, FilteredLeastSquares):
        uniform_weights = default_term.data.new_ones(())[None]
        return FilteredLeastSquares(
            default_term.operator,
            default_term.data,
            float(default_term.norm),
            default_term.power,
            uniform_weights,
        )
    return default_term


def _require_counts(measurement: Measurement, model: str) -> None:
    if isinstance(measurement, CtMeasurement):
        if measurement.photons is not None:
            return
        reason = "this sinogram gives no photon count; set photons, or"
    elif measurement.data.is_complex():
        reason = "these data are complex;"
    elif (measurement.data < 0).any():
        reason = "these data have negative values;"
    else:
        return
    raise InputError(f"data={model} needs counts, but {reason} use data=gaussian or data=l1.")


def _compute_local_mean(measurement: Measurement) -> Tensor:
    """Average the measured pixels over 3 x 3, to estimate the variance of each count.

    Taking a pixel's count itself as its variance would bias the image towards darker values.
    """
    operator, counts = measurement.operator, measurement.data
    measured = operator(counts.new_ones(len(counts), *operator.domain_shape)) != 0
    sums, measured_fractions = (
        functional.avg_pool2d(x.to(counts), 3, 1, 1) for x in (counts, measured)
    )
    return sums / replace_zeros_with_one(measured_fractions)


def _build_transmission_term(measurement: CtMeasurement) -> TransmissionCounts:
    assert measurement.photons is not None
    counts: Tensor = measurement.photons * torch.exp(-measurement.unit * measurement.data)
    typical_count = compute_masked_median(counts, compute_object_mask(measurement.data)).clamp(
        min=_ZERO_COUNT_THRESHOLD
    )
    counts = torch.where(counts < _ZERO_COUNT_THRESHOLD, 0, counts)
    # A ray's curvature is unit² counts.
    weight = (measurement.unit.square() * typical_count).reciprocal()
    return TransmissionCounts(
        measurement.data_term, weight, counts, measurement.photons, measurement.unit
    )
