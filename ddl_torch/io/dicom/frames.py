"""Parsing of one DICOM file into frames, and decoding of their pixels."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
import pydicom
from pydicom import Dataset, uid
from pydicom.dataelem import RawDataElement
from pydicom.pixels import apply_color_lut, iter_pixels, pixel_array

from ddl_torch.io.dicom.attributes import FrameAttributes, get_element_values
from ddl_torch.io.dicom.display import LinearMap, apply_modality_table, read_value_map
from ddl_torch.io.dicom.geometry import read_orientation, read_position
from ddl_torch.io.files import limits
from ddl_torch.io.files.opening import NotAScanError, Source
from ddl_torch.io.image.channels import LUMA_NOTE, compute_luma
from ddl_torch.io.metadata import Units, VolumeMetadata

AIR_HU = -1000.0
# Below any tissue or noise, and above the padding around the field of view (-2048, -3024).
_FILL_HU = -1500.0
_MAX_TISSUE_HU = 3000.0
_UNDEFINED_LENGTH = 0xFFFFFFFF
_LOSSY_METHODS = {
    uid.JPEGBaseline8Bit: "ISO_10918_1",
    uid.JPEGExtended12Bit: "ISO_10918_1",
    uid.JPEGLSNearLossless: "ISO_14495_1",
    uid.JPEG2000: "ISO_15444_1",
    uid.HTJ2K: "ISO_15444_15",
}


@dataclass(frozen=True)
class Series:
    """The attributes that all frames of one stack must share.

    Attributes:
        patient: PatientID, or None.
        uid: SeriesInstanceUID, or the file's directory if it has none.
        modality: Modality, or None if it is absent or "OT".
        units: The units of the decoded values, or None if unknown.
        size: (rows, columns).
        dtype: The type of the stored values.
        echo: The echo numbers or the effective echo time, as a grouping key.
        is_scout: Whether the image type is LOCALIZER.
    """

    patient: str | None
    uid: str
    modality: str | None
    units: Units | None
    size: tuple[int, int]
    dtype: np.dtype
    echo: str
    is_scout: bool


@dataclass(frozen=True, eq=False)
class Frame:
    """The location, geometry and value encoding of one slice.

    Attributes:
        source: The file that holds the frame.
        index: Zero-based index in that file, or None in a single-frame file.
        series: The attributes shared with the rest of its stack.
        label: The series number and description, as a viewer lists them.
        series_number: SeriesNumber, or None.
        study_uid: StudyInstanceUID.
        frame_of_reference_uid: FrameOfReferenceUID, or None.
        sop_class: SOPClassUID.
        sop_instance: SOPInstanceUID.
        order: Sort key, (InstanceNumber, frame index).
        position: The centre of the first pixel in LPS mm, or () if unknown.
        orientation: The six cosines of ImageOrientationPatient, or () if unknown.
        pixel_mm: Row and column spacing, or () if unknown.
        slice_mm: SpacingBetweenSlices, or else SliceThickness, or None.
        thickness_mm: SliceThickness, or None.
        is_descending: Whether the file stacks its frames against their normal.
        volume: The echo, time point and MR sequence parameters.
        time_step_ms: The interval between time points, or None.
        bits_stored: BitsStored, or else BitsAllocated.
        slope: RescaleSlope.
        intercept: RescaleIntercept.
        value_map: The map from rescaled values to the scan's values.
        lossy_history: The elements that record lossy compression, by keyword.
        notes: Messages for the user about how the values are interpreted.
        corner: The (row, column) offset of the frame's tile in a mosaic, or None.
    """

    source: Source
    index: int | None
    series: Series
    label: str
    series_number: int | None
    study_uid: str
    frame_of_reference_uid: str | None
    sop_class: str
    sop_instance: str
    order: tuple[float, ...]
    position: tuple[float, ...]
    orientation: tuple[float, ...]
    pixel_mm: tuple[float, ...]
    slice_mm: float | None
    thickness_mm: float | None
    is_descending: bool
    volume: VolumeMetadata
    time_step_ms: float | None
    bits_stored: int
    slope: float
    intercept: float
    value_map: LinearMap
    lossy_history: dict[str, Any]
    notes: tuple[str, ...]
    corner: tuple[int, int] | None = None


def read_dataset(
    file: IO[bytes], *, include_pixels: bool = False, defer_size: int | None = None
) -> Dataset:
    """Read a DICOM data set, with or without a preamble and a meta header.

    Args:
        file: A seekable binary file, which is read from its start.
        include_pixels: Whether to read PixelData and the elements after it.
        defer_size: Elements of more bytes than this are read on first access. None defers none.

    Returns:
        The data set, whose `file_meta` always has a TransferSyntaxUID.
    """
    file.seek(0)
    dataset = pydicom.dcmread(file, defer_size, stop_before_pixels=not include_pixels, force=True)
    if "TransferSyntaxUID" not in dataset.file_meta:  # old files begin without a meta header
        is_implicit_vr, _ = dataset.original_encoding
        syntax = uid.ImplicitVRLittleEndian if is_implicit_vr else uid.ExplicitVRLittleEndian
        dataset.file_meta.TransferSyntaxUID = syntax
    return dataset


def _read_lossy_history(dataset: Dataset) -> dict[str, Any]:
    """Return the elements that record lossy compression, even if the encoder omitted the flag."""
    flag = dataset.get("LossyImageCompression")
    method = _LOSSY_METHODS.get(dataset.file_meta.TransferSyntaxUID)
    if flag != "01" and (flag == "00" or not method):
        return {}
    return {
        "LossyImageCompression": "01",
        "LossyImageCompressionRatio": get_element_values(dataset, "LossyImageCompressionRatio"),
        "LossyImageCompressionMethod": get_element_values(dataset, "LossyImageCompressionMethod")
        or method,
    }


def parse_frames(source: Source, dataset: Dataset) -> list[Frame]:
    """Parse the header of a DICOM file into frames.

    Args:
        source: The file's location.
        dataset: Its header.

    Returns:
        The frames, in file order.

    Raises:
        NotAScanError: If the object has no image, or is a dose, a segmentation or a spectrum.
        EOFError: If the header is incomplete.
    """
    sop_class = dataset.file_meta.get("MediaStorageSOPClassUID") or dataset.get("SOPClassUID")
    if not (dataset.get("Rows") and dataset.get("Columns") and dataset.get("BitsAllocated")):
        if not sop_class or not len(dataset) or "Image Storage" in sop_class.name:
            raise EOFError("its DICOM header is incomplete")
        if sop_class == uid.MediaStorageDirectoryStorage:
            raise NotAScanError("a DICOMDIR index; its images are read from their directory")
        raise NotAScanError(f"DICOM without an image ({sop_class.name})")
    if dataset.get("Modality") in ("RTDOSE", "SEG") or sop_class == uid.MRSpectroscopyStorage:
        raise NotAScanError("a DICOM dose, segmentation or spectrum, not a scan")
    frame_count = int(dataset.get("NumberOfFrames") or 1)
    _validate_declared_size(source, dataset, frame_count)
    return [_parse_frame(source, dataset, index, frame_count) for index in range(frame_count)]


def _validate_declared_size(source: Source, dataset: Dataset, frame_count: int) -> None:
    if frame_count < 1:
        raise ValueError(f"NumberOfFrames is {frame_count}, expected at least 1")
    pixel_count = dataset.Rows * dataset.Columns
    limits.PART_COUNT.check(frame_count, source.path)
    limits.SLICE_PIXELS.check(pixel_count, source.path)
    declared_bytes = (
        frame_count
        * pixel_count
        * (dataset.get("SamplesPerPixel") or 1)
        * dataset.BitsAllocated
        // 8
    )
    limits.check_expansion(declared_bytes, source.file.stat().st_size, source.path)


def _parse_frame(source: Source, dataset: Dataset, index: int, frame_count: int) -> Frame:
    attributes = FrameAttributes(dataset, index)
    get_values, get_numbers = attributes.get_values, attributes.get_numbers
    (slope,) = get_numbers(1, "RescaleSlope") or (1.0,)
    (intercept,) = get_numbers(1, "RescaleIntercept") or (0.0,)
    rescale = LinearMap(slope, intercept)
    (slice_mm,) = get_numbers(1, "SpacingBetweenSlices", "SliceThickness") or (0.0,)
    pixel_mm = get_numbers(2, "PixelSpacing", "ImagerPixelSpacing")
    position, is_descending = read_position(attributes, frame_count)
    units, notes = _infer_units(dataset, slope, intercept, "".join(get_values("RescaleType")))
    modality, series_number = dataset.get("Modality"), get_values("SeriesNumber")
    return Frame(
        source=source,
        index=index if frame_count > 1 else None,
        series=Series(
            patient=str(dataset.get("PatientID") or "") or None,
            uid=str(dataset.get("SeriesInstanceUID") or source.path.parent),
            modality=None if modality in (None, "", "OT") else str(modality),
            units=units,
            size=(dataset.Rows, dataset.Columns),
            dtype=_get_stored_dtype(dataset),
            echo=str(get_values("EchoNumbers", "EffectiveEchoTime")),
            is_scout="LOCALIZER" in get_values("FrameType", "ImageType"),
        ),
        label=" ".join(map(str, ["series", *series_number, *get_values("SeriesDescription")])),
        series_number=next((int(n) for n in series_number if isinstance(n, int)), None),
        study_uid=str(dataset.get("StudyInstanceUID", "")),
        frame_of_reference_uid=str(dataset.get("FrameOfReferenceUID") or "") or None,
        sop_class=str(dataset.get("SOPClassUID", "")),
        sop_instance=str(dataset.get("SOPInstanceUID", "")),
        order=(*(get_numbers(1, "InstanceNumber") or (0.0,)), index),
        position=position,
        orientation=read_orientation(attributes),
        pixel_mm=pixel_mm if min(pixel_mm, default=0) > 0 else (),
        slice_mm=abs(slice_mm) or None,
        thickness_mm=attributes.get_positive_number("SliceThickness"),
        is_descending=is_descending,
        volume=_read_volume_metadata(attributes),
        time_step_ms=attributes.get_positive_number("TemporalResolution", "FrameTime"),
        bits_stored=dataset.get("BitsStored") or dataset.BitsAllocated,
        slope=slope,
        intercept=intercept,
        value_map=read_value_map(dataset, rescale, is_inverted=_is_inverted(dataset, units)),
        lossy_history=_read_lossy_history(dataset),
        notes=(*notes, *_describe_pixel_conversions(dataset, units)),
    )


def _read_volume_metadata(attributes: FrameAttributes) -> VolumeMetadata:
    get_number = attributes.get_positive_number
    temporal_index = get_number("TemporalPositionIndex", "TemporalPositionIdentifier")
    return VolumeMetadata(
        echo_number=int(get_number("EchoNumbers") or 0) or None,
        temporal_index=int(temporal_index or 0) or None,
        echo_time_ms=get_number("EchoTime", "EffectiveEchoTime"),
        repetition_time_ms=get_number("RepetitionTime"),
        flip_angle_deg=get_number("FlipAngle"),
    )


def _get_stored_dtype(dataset: Dataset) -> np.dtype:
    kind = "f" if "BitsStored" not in dataset else "i" if dataset.PixelRepresentation else "u"
    return np.dtype(f"{kind}{max(dataset.BitsAllocated // 8, 1)}")


def _infer_units(
    dataset: Dataset, slope: float, intercept: float, rescale_type: str
) -> tuple[Units | None, list[str]]:
    dtype = _get_stored_dtype(dataset)
    if dtype == np.uint8 and (slope, intercept) == (1, 0):
        return "grey", []
    if dataset.get("Modality") != "CT":
        return None, []
    keywords = ("ManufacturerModelName", "SeriesDescription", "ProtocolName")
    description = " ".join(str(dataset.get(keyword, "")) for keyword in keywords).lower()
    is_cone_beam = any(
        word in description for word in ("cbct", "cone-beam", "cone beam", "conebeam")
    )
    # An absent RescaleType means HU, which is plausible only if air can be stored.
    can_store_air = intercept <= AIR_HU or (dtype.kind != "u" and not is_cone_beam)
    if not (
        rescale_type.upper().startswith(("HU", "HOUNSFIELD"))
        or (not rescale_type and can_store_air)
    ):
        return None, ["the CT values are not calibrated, so they are not taken as HU"]
    return "HU", ["this is a cone-beam scan, whose HU are approximate"] if is_cone_beam else []


def _describe_pixel_conversions(dataset: Dataset, units: Units | None) -> Iterator[str]:
    if read_padding_values(dataset):
        yield f"padding is read as air ({AIR_HU:g} HU)" if units == "HU" else "padding is read as 0"
    if _is_inverted(dataset, units):
        yield "MONOCHROME1 is inverted, so that high values are bright"
    if not dataset.PhotometricInterpretation.startswith("MONOCHROME"):
        yield LUMA_NOTE
    if _read_lossy_history(dataset):
        yield "the pixels have been through lossy compression"


def _is_inverted(dataset: Dataset, units: Units | None) -> bool:
    # HU mean the same however they are displayed.
    return dataset.PhotometricInterpretation == "MONOCHROME1" and units != "HU"


def read_padding_values(dataset: Dataset) -> list[int]:
    """Read PixelPaddingValue and PixelPaddingRangeLimit.

    Args:
        dataset: The file's header.

    Returns:
        The stored value that marks padding, or both limits of a range. Empty if none is declared.
    """
    padding_values = get_element_values(dataset, "PixelPaddingValue") + get_element_values(
        dataset, "PixelPaddingRangeLimit"
    )
    # Scanners write these as signed or unsigned regardless of the pixel type: 63536 for -2000.
    pixel_dtype = np.int16 if dataset.get("PixelRepresentation") else np.uint16
    return np.array(padding_values, dtype=np.int64).astype(pixel_dtype).tolist()


def decode_frames(frames: Sequence[Frame], file: IO[bytes]) -> Iterator[np.ndarray]:
    """Decode frames to the scan's values, with rescaling, luma conversion and padding handled.

    Args:
        frames: Frames of one file.
        file: That file, open for binary reading.

    Yields:
        One image per frame, (rows, columns), in the units of `Frame.series`.
    """
    dataset, planes = read_stored_planes(frames, file)
    for frame, stored in zip(frames, planes, strict=True):
        if frame.corner is not None:
            (top, left), (rows, columns) = frame.corner, frame.series.size
            stored = stored[top : top + rows, left : left + columns]
        yield _convert_stored_values(stored, frame, dataset)


def read_stored_planes(
    frames: Sequence[Frame], file: IO[bytes]
) -> tuple[Dataset, Iterable[np.ndarray]]:
    """Read the stored values of frames, before any rescaling.

    Args:
        frames: Frames of one file.
        file: That file, which must stay open until the planes have been consumed.

    Returns:
        The file's header, and one plane per frame, (rows, columns) or (rows, columns, samples).
    """
    indices = [frame.index or 0 for frame in frames]
    is_single_frame = frames[0].index is None
    dataset = read_dataset(file, include_pixels=is_single_frame)
    syntax = dataset.file_meta.TransferSyntaxUID
    if not is_single_frame:
        if dataset.preamble and not (syntax.is_compressed or syntax.is_deflated):
            return dataset, iter_pixels(file, indices=indices)  # type: ignore[arg-type]
        dataset = read_dataset(file, include_pixels=True)
    if syntax.is_deflated:
        _validate_inflated_length(dataset)
    if is_single_frame:
        return dataset, [_decode_frame(dataset, 0)] * len(frames)
    return dataset, (_decode_frame(dataset, index) for index in indices)


def _decode_frame(dataset: Dataset, index: int) -> np.ndarray:
    if dataset.file_meta.TransferSyntaxUID.is_compressed:
        from ddl_torch.io.dicom.decoders import decompress_frame

        return decompress_frame(dataset, index)
    return pixel_array(dataset, index=index)


def _validate_inflated_length(dataset: Any) -> None:
    """Detect corruption by the inflated length, since DICOM's deflate stream has no checksum."""
    last_element = dataset.get_item(max(dataset.keys()))
    if isinstance(last_element, RawDataElement) and last_element.length != _UNDEFINED_LENGTH:
        expected_size, size = (
            last_element.value_tell + last_element.length,
            len(dataset.buffer.getvalue()),
        )
        if size != expected_size:
            raise ValueError(f"it inflates to {size} bytes, expected {expected_size}")


def _convert_stored_values(stored: np.ndarray, frame: Frame, dataset: Dataset) -> np.ndarray:
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        colour = apply_color_lut(stored, dataset)
        return compute_luma(colour) * np.iinfo(stored.dtype).max / np.iinfo(colour.dtype).max
    if stored.ndim == 3:
        return compute_luma(stored)
    if dataset.get("ModalityLUTSequence"):
        values = apply_modality_table(stored, dataset)
    else:
        values = stored.astype(np.float64) * frame.slope + frame.intercept
    if frame.value_map != LinearMap():
        values = frame.value_map.apply(values)
    is_hu = frame.series.units == "HU"
    if padding_values := read_padding_values(dataset):
        is_padding = (stored >= min(padding_values)) & (stored <= max(padding_values))
        values[_exclude_tissue(is_padding, values, is_hu)] = AIR_HU if is_hu else 0
    if is_hu and values[0, 0] <= _FILL_HU:  # padding that the header does not declare
        values[values <= _FILL_HU] = AIR_HU
    return values


def _exclude_tissue(is_padding: np.ndarray, values: np.ndarray, is_hu: bool) -> np.ndarray:
    """Where tissue can have the padding's value, keep only the regions that touch a corner."""
    padding_value = values.flat[is_padding.argmax()]
    low, high = (AIR_HU, _MAX_TISSUE_HU) if is_hu else (values.min(), values.max())
    if not (low < padding_value < high and is_padding.any()):
        return is_padding
    from scipy.ndimage import binary_propagation

    corners = np.ix_((0, -1), (0, -1))
    seeds = np.zeros_like(is_padding)
    seeds[corners] = is_padding[corners]
    return binary_propagation(seeds, mask=is_padding)
