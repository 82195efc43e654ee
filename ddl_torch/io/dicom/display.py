"""How DICOM pixels are displayed: polarity, windows and VOI lookup tables (PS3.3, C.11).

Windows and VOI LUTs apply to modality values, which are the stored values after the rescale or the
modality LUT. A `LinearMap` relates those to the values of a `Scan`.
"""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from pydicom import Dataset

from ddl_torch.io.dicom.attributes import FrameAttributes, get_element_values
from ddl_torch.io.image.quantisation import format_decimals

_MAPPING_LABEL = "DDL_TORCH"


@dataclass(frozen=True)
class LinearMap:
    """The map y = slope * x + intercept.

    Attributes:
        slope: Scale factor.
        intercept: Offset, in the units of y.
    """

    slope: float = 1.0
    intercept: float = 0.0

    def apply(self, x: Any) -> Any:
        """Evaluate the map.

        Args:
            x: A number or an array of any shape.

        Returns:
            `slope * x + intercept`.
        """
        return self.slope * x + self.intercept

    def invert(self) -> LinearMap:
        """Return the map from y to x."""
        return LinearMap(1 / self.slope, -self.intercept / self.slope)

    def compose(self, inner: LinearMap) -> LinearMap:
        """Compose this map with another.

        Args:
            inner: The map to apply first.

        Returns:
            The map from x to `self.apply(inner.apply(x))`.
        """
        return LinearMap(self.slope * inner.slope, self.apply(inner.intercept))


def read_value_map(dataset: Dataset, rescale: LinearMap, *, is_inverted: bool) -> LinearMap:
    """Return the map from the modality values of `dataset` to the values of its scan.

    Args:
        dataset: The file's header.
        rescale: The frame's RescaleSlope and RescaleIntercept.
        is_inverted: Whether to mirror the range of possible values, for MONOCHROME1.
    """
    for mapping in dataset.get("RealWorldValueMappingSequence", []):
        if mapping.get("LUTLabel") == _MAPPING_LABEL:
            return LinearMap(mapping.RealWorldValueSlope, mapping.RealWorldValueIntercept)
    if not is_inverted:
        return LinearMap()
    if tables := dataset.get("ModalityLUTSequence"):
        entries = _read_lut_entries(tables[0], dataset)
        return LinearMap(-1.0, float(entries.min()) + float(entries.max()))
    level_count = 2.0 ** dataset.get("BitsStored", 0)
    min_stored_value = -level_count / 2 if dataset.get("PixelRepresentation") else 0.0
    return LinearMap(
        -1.0, rescale.apply(min_stored_value) + rescale.apply(min_stored_value + level_count - 1)
    )


def apply_modality_table(stored: np.ndarray, dataset: Dataset) -> np.ndarray:
    """Map stored values through the modality LUT.

    pydicom's function rejects tables of 12 bits, which older radiographs have.

    Args:
        stored: Stored pixel values, (rows, columns).
        dataset: A header with a ModalityLUTSequence.

    Returns:
        Modality values as float64, (rows, columns).
    """
    table = dataset.ModalityLUTSequence[0]
    # The first input is signed if the pixels are, whichever VR the descriptor has.
    input_type = np.int16 if dataset.PixelRepresentation else np.uint16
    first_input = np.array(table.LUTDescriptor[1]).astype(input_type)
    entries = _read_lut_entries(table, dataset).astype(np.float64)
    return entries.take(stored.astype(np.int64) - first_input, mode="clip")


def _read_lut_entries(table: Dataset, dataset: Dataset) -> np.ndarray:
    """Read the LUTData of `table`, which is an item of a sequence in `dataset`."""
    entry_count = table.LUTDescriptor[0] % 65536 or 65536
    if not (values := get_element_values(table, "LUTData")):
        raise ValueError("LUTData is empty")
    if not isinstance(data := values[0], bytes):
        return np.array(values)
    byte_order = "<" if dataset.file_meta.TransferSyntaxUID.is_little_endian else ">"
    is_packed = len(data) < 2 * entry_count  # 8-bit entries, two to a word
    return np.frombuffer(data, "u1" if is_packed else f"{byte_order}u2")[:entry_count]


def build_value_mapping(value_map: LinearMap) -> Dataset:
    """Build a RealWorldValueMappingSequence item.

    Args:
        value_map: The map from 16-bit stored values to the scan's values.

    Returns:
        The item, with the label that `read_value_map` recognises.
    """
    units = Dataset()
    units.CodeValue, units.CodingSchemeDesignator = "[arb'U]", "UCUM"
    units.CodeMeaning = "arbitrary unit"
    mapping = Dataset()
    mapping.LUTLabel, mapping.LUTExplanation = _MAPPING_LABEL, "Values before scaling for display"
    mapping.MeasurementUnitsCodeSequence = [units]
    mapping.add_new("RealWorldValueFirstValueMapped", "US", 0)
    mapping.add_new("RealWorldValueLastValueMapped", "US", 65535)
    mapping.RealWorldValueSlope = value_map.slope
    mapping.RealWorldValueIntercept = value_map.intercept
    return mapping


def build_window(low: float, high: float) -> Dataset:
    """Build the display window for a range of modality values.

    Args:
        low: The value to display as black.
        high: The value to display as white.

    Returns:
        A data set with WindowCenter and WindowWidth.
    """
    window = Dataset()
    numbers = (low + high + 1) / 2, abs(high - low) + 1
    window.WindowCenter, window.WindowWidth = format_decimals(numbers)
    return window


def convert_voi(source: FrameAttributes, to_output: LinearMap, *, is_signed: bool) -> Dataset:
    """Return the windows and VOI LUTs that display an output slice like its source.

    Args:
        source: The source frame.
        to_output: From its modality values to the output's. A negative slope inverts polarity.
        is_signed: Whether the output's modality values can be negative.

    Returns:
        The elements of the VOI LUT module. Empty if the source has no valid window or table.
    """
    voi = Dataset()
    if not source.dataset.PhotometricInterpretation.startswith("MONOCHROME"):
        return voi
    with suppress(ValueError):  # malformed values
        voi.update(_convert_windows(source, to_output))
    if (tables := source.get_element("VOILUTSequence")) and abs(to_output.slope) == 1:
        with suppress(ValueError, AttributeError):
            voi.VOILUTSequence = [
                _convert_voi_lut(table, source.dataset, to_output, is_signed)
                for table in tables.value
            ]
    return voi


def _convert_windows(source: FrameAttributes, to_output: LinearMap) -> Dataset:
    voi_function = "".join(source.get_values("VOILUTFunction")) or "LINEAR"
    # LINEAR spans width - 1 around centre - 0.5. LINEAR_EXACT and SIGMOID have no such offsets.
    offset = 1.0 if voi_function == "LINEAR" else 0.0
    centres, widths = (
        np.array(source.get_values(keyword), float) for keyword in ("WindowCenter", "WindowWidth")
    )
    window_count = min(len(centres), len(widths))
    centres, widths = centres[:window_count], widths[:window_count]
    is_valid = np.isfinite(centres + widths) & (widths >= offset) & (widths > 0)
    windows = Dataset()
    if not is_valid.any():
        return windows
    centres = to_output.apply(centres[is_valid] - offset / 2) + offset / 2
    widths = abs(to_output.slope) * (widths[is_valid] - offset) + offset
    windows.WindowCenter, windows.WindowWidth = format_decimals(centres), format_decimals(widths)
    if voi_function != "LINEAR":
        windows.VOILUTFunction = voi_function
    explanations = source.get_values("WindowCenterWidthExplanation")
    if len(explanations) == len(centres) == window_count:
        windows.WindowCenterWidthExplanation = explanations
    return windows


def _convert_voi_lut(
    table: Dataset, source: Dataset, to_output: LinearMap, is_signed: bool
) -> Dataset:
    _, first_input, bit_count = get_element_values(table, "LUTDescriptor")
    entries = _read_lut_entries(table, source)
    if to_output.slope < 0:
        first_input += len(entries) - 1
        entries = (2**bit_count - 1 - entries[::-1].astype(np.int64)).clip(0)
    first_input = round(to_output.apply(first_input))
    # The descriptor cannot state an input below the range of the output's type.
    skipped_count = min(max((-32768 if is_signed else 0) - first_input, 0), len(entries) - 1)
    entries, first_input = entries[skipped_count:], first_input + skipped_count
    converted = Dataset()
    descriptor = [len(entries) % 65536, first_input, bit_count]
    converted.add_new("LUTDescriptor", "SS" if first_input < 0 else "US", descriptor)
    converted.add_new("LUTData", "OW", entries.astype("<u2").tobytes())
    if explanation := table.get("LUTExplanation"):
        converted.LUTExplanation = explanation
    return converted
