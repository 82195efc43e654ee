"""The input of every method: the data, their operator, and estimates of range and noise."""

import math
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ddl_torch._utils.tensors import compute_norm
from ddl_torch.errors import InputError
from ddl_torch.operators import Operator, Reshape
from ddl_torch.solvers import LeastSquares
from ddl_torch.tasks.estimation import (
    estimate_intensity_scale,
    estimate_noise_gain,
    estimate_noise_sigma,
    estimate_operator_norm,
    solve_smooth_least_squares,
)

FAMILY_NAMES = {
    "sr": "images to enlarge",
    "denoise": "noisy images",
    "deblur": "blurred images",
    "inpaint": "images with holes",
    "ct": "CT sinograms",
    "mri": "MRI k-space",
    "generic": "data of a custom operator",
}
# The families whose data are images themselves.
IMAGE_FAMILIES = ("sr", "denoise", "deblur", "inpaint")

# The discretisation error that even noiseless data have, as a fraction of the image's range.
_MODEL_ERROR = 0.002


@dataclass(frozen=True)
class Measurement:
    """A batch of data y = Ax + n, without the target x.

    `from_operator` creates one for any operator; subclasses add modality-specific behaviour. For
    volumes, (batch, 1, slices, H, W), the per-item tensors have one more axis too.

    Attributes:
        data: y, (batch, *operator.range_shape).
        operator: The forward operator A.
        scale: The intensity range of each image, (batch, 1, 1, 1). Zero for an empty image.
        noise: The standard deviation of n in the units of `data`, (batch, 1, 1, 1).
        guide: A registered image of another modality, in about [0, 1], if one was acquired.
        operator_norm: An upper bound of ||A||. The data terms of subclasses do not use it.
    """

    family: ClassVar[str] = "generic"
    non_negative: ClassVar[bool] = False

    data: Tensor
    operator: Operator
    scale: Tensor
    noise: Tensor
    guide: Tensor | None = field(default=None, kw_only=True)
    operator_norm: float | None = field(default=None, kw_only=True)

    @staticmethod
    @torch.no_grad()
    def from_operator(
        data: Tensor | ArrayLike,
        operator: Operator,
        noise_sigma: float | Tensor | ArrayLike | None = None,
    ) -> Measurement:
        """Create a measurement for any operator, and estimate its norm and the image's range.

        Args:
            data: A real or complex tensor or NumPy array, of shape `operator.range_shape` or
                (batch, *range_shape). An array is moved to the operator's device.
            operator: A map from (channels, H, W) images or (channels, slices, H, W) volumes.
            noise_sigma: The standard deviation of white noise in the units of `data`, as one
                number or one for each item. For complex data it is that of the complex sample.
                By default it is estimated.

        Returns:
            A batch in single precision, of one item if `data` has no batch axis.

        Raises:
            InputError: If an argument has the wrong type, shape, dtype or device.

        Example:
            >>> operator = Operator.from_functions(lambda x: x[..., ::2], domain_shape=(1, 16, 16))
            >>> Measurement.from_operator(np.full((1, 16, 8), 3.0), operator, noise_sigma=0.01)
            Measurement(data=(1, 1, 16, 8) float32 on cpu, \
operator=FunctionExpression((1, 16, 16) -> (1, 16, 8)), scale=3, noise=0.01)
        """
        batch = _convert_data(data, operator)
        ones = batch.real.new_ones(len(batch), *[1] * len(operator.domain_shape))
        noise = None if noise_sigma is None else _convert_noise_sigma(noise_sigma, ones)
        if not 0 < (norm := estimate_operator_norm(operator, batch)) < math.inf:
            raise InputError(f"operator must have a positive, finite norm, got {norm}.")

        # Estimates are made at unit norm and unit peak, so that no scaling overflows their squares.
        peak = replace_zeros_with_one(batch.abs().flatten(1).amax(1)).view_as(ones)
        normalised = Measurement(batch, operator, peak / norm, 0 * ones, operator_norm=norm)
        normalised = normalised.normalise_intensity()
        images = normalised.reconstruct_direct()
        if noise is None:
            noise = peak * estimate_noise_sigma(normalised.operator, normalised.data, images)
        # Noise inflates the range of `images`, so the range is measured again with more smoothing.
        normalised = replace(normalised, scale=estimate_intensity_scale(images), noise=noise / peak)
        scale = estimate_intensity_scale(normalised.reconstruct_direct()) * peak / norm
        return Measurement(batch, operator, scale, noise, operator_norm=norm)

    def __init_subclass__(cls) -> None:
        # `dataclass` keeps a `__repr__` only if the class itself has one.
        if "__repr__" not in vars(cls):
            cls.__repr__ = cls.__repr__  # type: ignore[method-assign]

    def __repr__(self) -> str:
        data = f"{tuple(self.data.shape)} {str(self.data.dtype).removeprefix('torch.')}"
        return (
            f"{type(self).__name__}(data={data} on {self.data.device}, operator={self.operator}, "
            f"scale={_format_range(self.scale)}, noise={_format_range(self.noise)})"
        )

    def to(self, device: torch.device | str) -> Self:
        """Return a copy whose tensors and operator are on another device.

        Args:
            device: The destination device.
        """
        moved_fields: dict[str, Any] = {
            member.name: value.to(torch.device(device))
            for member in fields(self)
            if isinstance(value := getattr(self, member.name), Tensor | Operator)
        }
        return replace(self, **moved_fields)

    @torch.no_grad()
    def reconstruct_direct(self) -> Tensor:
        """Compute the direct reconstruction, (batch, *domain_shape).

        For a generic operator it is a smooth least-squares solution. Subclasses use bicubic
        interpolation, filtered back-projection or zero filling.
        """
        normalised = self._normalise_operator()
        return solve_smooth_least_squares(
            normalised.operator,
            normalised.data,
            normalised.noise / replace_zeros_with_one(normalised.scale),
        )

    @cached_property
    def data_term(self) -> LeastSquares:
        """½||Ax - y||², scaled as if A had norm 1."""
        norm = self.operator_norm or estimate_operator_norm(self.operator, self.data)
        return LeastSquares(self.operator, self.data, norm)

    def get_acquisition_parameters(self) -> dict[str, float | str]:
        """Return the acquisition parameters to compare with a model's training range."""
        return {}

    @cached_property
    def prior_scale(self) -> float:
        """The factor on a prior's default weight for noisy data; denser data need a larger one."""
        if self.family != "generic":
            return 1.0
        # An empirical fit to TV's best weight on validation images, for seven types of operator.
        normalised = self._normalise_operator()
        return 12 * estimate_noise_gain(normalised.operator, normalised.data) ** 0.75

    @property
    def log_density(self) -> float | Tensor:
        """The log sampling density relative to the default. Learned schedules depend on it."""
        return math.log(self.prior_scale)

    @cached_property
    def effective_sigma(self) -> Tensor:
        """The image-domain sigma of noise plus model error, (batch, 1, 1, 1). Always positive."""
        return self.noise / self.data_term.norm + _MODEL_ERROR * replace_zeros_with_one(self.scale)

    @property
    def noise_fraction(self) -> Tensor:
        """The fraction of `effective_sigma` that is due to noise, in [0, 1]."""
        return self.noise / self.data_term.norm / self.effective_sigma

    def combine_channels(self, image: Tensor) -> Tensor:
        """Combine the channels of a solution. Only MRI, with several sets of maps, changes it.

        Args:
            image: A solution, (batch, *operator.domain_shape).
        """
        return image

    def compute_relative_residual(self, image: Tensor) -> Tensor:
        """Compute ||Ax - y|| / ||y|| for each item, (batch,).

        Args:
            image: x, (batch, *operator.domain_shape).
        """
        return (
            compute_norm(self.compute_residual(image))
            / replace_zeros_with_one(compute_norm(self.data))
        ).flatten()

    def compute_residual(self, image: Tensor) -> Tensor:
        """Compute Ax - y, in the shape and units of `data`.

        Args:
            image: x, (batch, *operator.domain_shape).
        """
        return self.operator(image) - self.data

    def normalise_intensity(self) -> Self:
        """Return this measurement at unit scale, with `data` and `noise` divided by `scale`.

        An operator of the generic family is also divided by its norm.
        """
        normalised = self._normalise_operator() if self.family == "generic" else self
        scale = replace_zeros_with_one(normalised.scale)
        return replace(
            normalised,
            data=normalised.data / scale,
            noise=normalised.noise / scale,
            scale=torch.ones_like(scale),
        )

    def _normalise_operator(self) -> Self:
        """Return the same problem with ||A|| = 1, and data that have as many axes as images."""
        operator, data, norm = self.operator, self.data, float(self.data_term.norm)
        if data.ndim != self.scale.ndim:  # Per-item values must broadcast against the data.
            data = data.reshape(*self.scale.shape[:-1], -1)
            operator = Reshape(operator.range_shape, data.shape[1:]) @ operator
        if norm != 1:
            operator, data = 1 / norm * operator, data / norm
        return replace(
            self, data=data, operator=operator, noise=self.noise / norm, operator_norm=1.0
        )


class Example(NamedTuple):
    """A measurement with its ground truth.

    Attributes:
        measurement: The simulated data.
        target: The images that were measured, (batch, 1, H, W).
    """

    measurement: Measurement
    target: Tensor

    def normalise_intensity(self) -> Example:
        """Return this example with both its data and its target divided by the image range."""
        target = self.target / replace_zeros_with_one(self.measurement.scale)
        return Example(self.measurement.normalise_intensity(), target)

    def quantise_data(self, levels_per_unit: Tensor) -> Example:
        """Return this example with its data rounded as in an integer file.

        Args:
            levels_per_unit: The number of quantisation levels per unit of the data, (batch,).
        """
        levels_per_unit = levels_per_unit.view_as(self.measurement.scale)
        data = (self.measurement.data * levels_per_unit).round() / levels_per_unit
        return Example(replace(self.measurement, data=data), self.target)


def _convert_data(data: Tensor | ArrayLike, operator: Operator) -> Tensor:
    """Validate the arguments of `from_operator`, and return `data` as a batch."""
    if not isinstance(operator, Operator):
        raise InputError(
            f"operator must be an Operator, got {type(operator).__name__}; "
            "wrap a function with Operator.from_functions."
        )
    if len(operator.domain_shape) not in (3, 4):
        raise InputError(
            "operator.domain_shape must be (channels, H, W) or (channels, slices, H, W), "
            f"got {operator.domain_shape}."
        )
    if not isinstance(data, Tensor):
        if (array := np.asarray(data)).dtype.kind not in "iufc":
            raise InputError(f"data must have a real or complex dtype, got {array.dtype}.")
        dtype = np.complex64 if array.dtype.kind == "c" else np.float32
        data = torch.from_numpy(np.array(array, dtype, order="C")).to(operator.device)
    if data.dtype == torch.bool:
        raise InputError(f"data must have a real or complex dtype, got {data.dtype}.")
    shape = tuple(operator.range_shape)
    batch = data[None] if data.shape == shape else data
    if batch.shape[1:] != shape or not len(batch):
        raise InputError(
            f"data must have the operator's range_shape {shape}, with or without a batch axis, "
            f"got {tuple(data.shape)}."
        )
    batch = batch.detach().to(torch.complex64 if batch.is_complex() else torch.float32)
    try:
        if batch.is_complex() and operator.is_real_only:
            raise InputError(f"expected a real dtype, got {data.dtype}.")
        round_trip = operator(operator.adjoint(batch))
    except InputError as error:
        raise InputError(f"data do not suit {operator}: {error}") from None
    if len(round_trip) != len(batch):
        raise InputError(
            f"data must have the operator's batch size {len(round_trip)}, got {len(batch)}."
        )
    if count := int((~batch.isfinite()).sum()):
        raise InputError(f"data must be finite, got {count} NaN or infinite values.")
    return batch.to(round_trip.dtype)


def _convert_noise_sigma(noise_sigma: float | Tensor | ArrayLike, ones_template: Tensor) -> Tensor:
    """Validate `noise_sigma`, and return it in the shape of `ones_template`."""
    values = np.asarray(noise_sigma.tolist() if isinstance(noise_sigma, Tensor) else noise_sigma)
    is_valid = values.dtype.kind in "iuf" and np.isfinite(values).all() and (values >= 0).all()
    if not is_valid or values.size not in (1, len(ones_template)):
        raise InputError(
            "noise_sigma must be one non-negative number, or one for each of "
            f"{len(ones_template)} items, "
            f"got {noise_sigma!r}."
        )
    return ones_template * ones_template.new_tensor(values.ravel().tolist()).view(
        -1, *ones_template.shape[1:]
    )


def _format_range(values: Tensor) -> str:
    if values.is_meta:
        return "..."
    return " to ".join(
        dict.fromkeys(f"{float(extremum):.3g}" for extremum in values.detach().aminmax())
    )


def replace_zeros_with_one(values: Tensor) -> Tensor:
    """Replace every element that is not positive with 1, to make a safe divisor.

    Args:
        values: Non-negative values of any shape.
    """
    return torch.where(values > 0, values, 1)


def cast_batch(data: Tensor, dtype: torch.dtype, axes: str) -> Tensor:
    """Check the rank of a batch, and cast it to the precision that methods work in.

    Args:
        data: The batch.
        dtype: The dtype of the result.
        axes: The expected axis names, separated by commas, such as "batch, coils, H, W".

    Raises:
        ValueError: If `data` has another number of axes.
    """
    if data.ndim != len(axes.split(",")):
        raise ValueError(f"expected data of shape ({axes}), got {tuple(data.shape)}")
    return data.to(dtype)


def compute_masked_median(values: Tensor, mask: Tensor) -> Tensor:
    """Compute the median of each item's selected values.

    Args:
        values: (batch, ...).
        mask: Boolean selection that broadcasts to `values`.

    Returns:
        (batch, 1, ...), with as many axes as `values`. Zero where nothing is selected.
    """
    medians = torch.where(mask, values, torch.nan).flatten(1).nanmedian(1).values
    return medians.nan_to_num(0).reshape(-1, *[1] * (values.ndim - 1))
