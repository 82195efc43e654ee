"""Conversions of pixel values that several formats share."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class IntegerEncoding:
    """A linear quantisation: value = slope * stored + intercept.

    Attributes:
        dtype: The type of the stored numbers.
        slope: The quantisation step, in the units of the values.
        intercept: The value of a stored zero.
    """

    dtype: type[np.integer]
    slope: float = 1.0
    intercept: float = 0.0

    @classmethod
    def from_range(cls, low: float, high: float) -> IntegerEncoding:
        """Create the encoding that maps a range of values onto 16 unsigned bits.

        Args:
            low: The value to store as 0.
            high: The value to store as 65535.
        """
        # Nine digits identify any float32 and fit DICOM's 16-character decimal strings.
        slope, intercept = (float(f"{x:.9g}") for x in ((high - low) / 65535 or 1.0, low))
        return cls(np.uint16, slope, intercept)

    @property
    def is_identity(self) -> bool:
        """Whether the stored numbers equal the values."""
        return (self.slope, self.intercept) == (1, 0)

    def encode(self, values: np.ndarray) -> np.ndarray:
        """Quantise values by rounding, and clip them to the range of `dtype`.

        Args:
            values: Real values of any shape.

        Returns:
            The stored numbers, of the same shape.
        """
        limits = np.iinfo(self.dtype)
        stored = np.rint((values.astype(np.float64) - self.intercept) / self.slope)
        return stored.clip(limits.min, limits.max).astype(self.dtype)


def format_decimals(numbers: Iterable[float]) -> list[str]:
    """Format numbers as DICOM decimal strings, which have at most 16 characters.

    Args:
        numbers: The values, of which nine significant digits are kept.
    """
    return [f"{number:.9g}" for number in numbers]


def can_store_unscaled(
    dtype: type[np.integer], low: float, high: float, *, is_integral: bool
) -> bool:
    """Return whether values fit an integer type unscaled, with rounding under 0.2% of their range.

    Args:
        dtype: The integer type.
        low: The minimum value.
        high: The maximum value.
        is_integral: Whether all values are integers, so that rounding is exact.
    """
    limits = np.iinfo(dtype)
    return limits.min <= low and high <= limits.max and (is_integral or high - low >= 255)


def has_integer_values(values: np.ndarray) -> bool:
    """Return whether every value is an integer.

    Args:
        values: Real values of any shape.
    """
    return bool((values == np.rint(values)).all())
