"""Writing a scan as a derived DICOM series, with one file per slice."""

import tempfile
import warnings
from collections import Counter
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from datetime import datetime
from itertools import groupby, repeat
from pathlib import Path
from typing import Any

import numpy as np
from pydicom import Dataset, FileMetaDataset, uid

from ddl_torch import __version__
from ddl_torch.io.dicom.attributes import FrameAttributes
from ddl_torch.io.dicom.display import (
    LinearMap,
    build_value_mapping,
    build_window,
    convert_voi,
)
from ddl_torch.io.dicom.frames import Frame, read_dataset
from ddl_torch.io.dicom.geometry import describe_orientation
from ddl_torch.io.dicom.mosaic import TILED_IMAGE_TYPES
from ddl_torch.io.files.opening import open_sources, read_raw_planes, report_read_errors
from ddl_torch.io.image.quantisation import (
    IntegerEncoding,
    can_store_unscaled,
    format_decimals,
    has_integer_values,
)
from ddl_torch.io.metadata import VolumeMetadata
from ddl_torch.io.scan import Scan
from ddl_torch.messages import WarningMessage

# DCMTK and the viewers built on it round rescaled values to 32-bit integers before the window.
_MIN_DISPLAY_RANGE, _MAX_DISPLAY_VALUE = 100, 2**31 - 1
_WINDOW_PERCENTILES, _WINDOW_SAMPLES_PER_AXIS = (0.1, 99.9), 64

# Elements that must be present: the source's value if it has one, else the one given here.
_REQUIRED_ELEMENTS: dict[str, Any] = dict.fromkeys(
    (
        "PatientName",
        "PatientID",
        "PatientBirthDate",
        "PatientSex",
        "StudyDate",
        "StudyTime",
        "StudyID",
        "AccessionNumber",
        "ReferringPhysicianName",
    )
)
_SOP_CLASSES: dict[str, tuple[str, dict[str, Any]]] = {
    "CT": (uid.CTImageStorage, dict.fromkeys(("KVP", "AcquisitionNumber", "PatientPosition"))),
    "MR": (
        uid.MRImageStorage,
        {
            "ScanningSequence": "RM",
            "SequenceVariant": "NONE",
            "ScanOptions": None,
            "MRAcquisitionType": None,
            "RepetitionTime": None,
            "EchoTime": None,
            "EchoTrainLength": None,
            "PatientPosition": None,
        },
    ),
    "OT": (uid.SecondaryCaptureImageStorage, {"ConversionType": "WSD", "PatientOrientation": None}),
}
# Elements that remain valid for a processed image, unlike private elements and pixel statistics.
_INHERITED_PER_SERIES = (
    "StudyDescription",
    "IssuerOfPatientID",
    "PatientAge",
    "PatientSize",
    "PatientWeight",
    "PatientIdentityRemoved",
    "DeidentificationMethod",
    "DeidentificationMethodCodeSequence",
    "BurnedInAnnotation",
    "BodyPartExamined",
    "Laterality",
    "ContrastBolusAgent",
    "PatientPosition",
)
_INHERITED_PER_SLICE = (
    "ImageLaterality",
    "ViewPosition",
    "PatientOrientation",
    "AcquisitionNumber",
    "AcquisitionDate",
    "AcquisitionTime",
    "MagneticFieldStrength",
    "InversionTime",
    "TriggerTime",
    "DiffusionBValue",
    "DiffusionGradientOrientation",
)


@dataclass(frozen=True)
class _PixelEncoding:
    """How the values of a series are stored and displayed."""

    code: IntegerEncoding
    bits_stored: int
    # From modality values to the scan's. Unless it is the identity, it replaces the rescale.
    value_map: LinearMap
    default_window: tuple[float, float]  # in the scan's values

    @property
    def is_mapped(self) -> bool:
        return self.value_map != LinearMap()


def write(
    output_directory: Path, scan: Scan, slices: Iterable[np.ndarray], description: str
) -> list[str]:
    """Write a scan as a derived DICOM series.

    Args:
        output_directory: The directory to create. It must not exist.
        scan: The geometry, units and source frames of the output.
        slices: `scan.shape[0]` float32 images, (rows, columns), in `scan.units`.
        description: Text for SeriesDescription and DerivationDescription, truncated to fit.

    Returns:
        Notes for the user on the object type and the value encoding.
    """
    output_directory.mkdir()
    modality = "CT" if scan.units == "HU" else scan.modality or "OT"
    # CT and MR objects must state a position, an orientation and a spacing.
    object_type = modality if modality in _SOP_CLASSES and _has_full_geometry(scan) else "OT"
    # Viewers expect one slope for a series, and it depends on all slices.
    with tempfile.TemporaryFile(dir=output_directory) as spool:
        ranges, is_integer_valued = [], True
        for plane in slices:
            ranges.append(_measure_range(plane))
            is_integer_valued = is_integer_valued and has_integer_values(plane)
            spool.write(plane.tobytes())
        spool.seek(0)
        encoding = _choose_encoding(scan, object_type, np.array(ranges), is_integer_valued)
        planes = read_raw_planes(spool, scan.shape, np.dtype(np.float32))
        headers = _build_headers(scan, modality, object_type, encoding, description)
        with closing(headers):  # which holds a source file open
            for instance_number, (plane, image) in enumerate(zip(planes, headers, strict=True), 1):
                image.InstanceNumber = instance_number
                stored = encoding.code.encode(plane)
                photometric = image.get("PhotometricInterpretation", "MONOCHROME2")
                image.set_pixel_data(stored, photometric, encoding.bits_stored)  # and a new UID
                image.save_as(
                    output_directory / f"{instance_number:05d}.dcm", enforce_file_format=True
                )
    return list(_collect_notes(scan, modality, encoding))


def _has_full_geometry(scan: Scan) -> bool:
    return scan.spacing_known and scan.orientation_known and scan.position_known


def _measure_range(plane: np.ndarray) -> tuple[float, ...]:
    """Return the minimum, the two `_WINDOW_PERCENTILES` and the maximum."""
    row_step, column_step = (max(length // _WINDOW_SAMPLES_PER_AXIS, 1) for length in plane.shape)
    sample = np.sort(plane[::row_step, ::column_step], axis=None)
    indices = [int(percentile / 100 * (sample.size - 1)) for percentile in _WINDOW_PERCENTILES]
    return tuple(map(float, (plane.min(), *sample[indices], plane.max())))


def _choose_encoding(
    scan: Scan, object_type: str, ranges: np.ndarray, is_integer_valued: bool
) -> _PixelEncoding:
    """Choose the pixel encoding from `ranges`, which holds `_measure_range` of each slice."""
    low, window_low = ranges[:, :2].min(axis=0).tolist()
    window_high, high = ranges[:, 2:].max(axis=0).tolist()
    if scan.is_stored_unscaled(np.uint8):
        window_low, window_high = 0, 255
    elif window_low == window_high:
        window_low, window_high = low, high
    code, value_map = (
        _choose_integer_code(scan, object_type, low, high, is_integer_valued),
        LinearMap(),
    )
    is_displayable = high - low >= _MIN_DISPLAY_RANGE and max(-low, high) <= _MAX_DISPLAY_VALUE
    # Keep the rescaled units of a DICOM source, since its windows and its users rely on them.
    keeps_units = scan.units == "HU" or any(abs(f.value_map.slope) == 1 for f in scan.frames[:1])
    if not (is_displayable or keeps_units):
        value_map = LinearMap(code.slope, code.intercept)
    return _PixelEncoding(
        code, _count_stored_bits(scan, code, high), value_map, (window_low, window_high)
    )


def _choose_integer_code(
    scan: Scan, object_type: str, low: float, high: float, is_integer_valued: bool
) -> IntegerEncoding:
    if scan.units == "HU":
        if can_store_unscaled(np.int16, round(low), round(high), is_integral=True):
            return IntegerEncoding(np.int16)
        if round(high) - round(low) <= 65535:
            return IntegerEncoding(np.uint16, intercept=round(low))
        return IntegerEncoding.from_range(low, high)
    if (
        scan.is_stored_unscaled(np.uint8) and object_type == "OT"
    ):  # CT and MR objects must have 16 bits
        return IntegerEncoding(np.uint8)
    # Keep the source's integer scale if the values fit: some MR viewers ignore RescaleSlope.
    if is_integer_valued or (scan.dtype.kind in "iu" and not scan.rescaled):
        for dtype in (np.uint16, np.int16):
            if can_store_unscaled(dtype, low, high, is_integral=is_integer_valued):
                return IntegerEncoding(dtype)
    return IntegerEncoding.from_range(low, high)


def _count_stored_bits(scan: Scan, code: IntegerEncoding, high: float) -> int:
    """Keep a source's BitsStored if it suffices: without a window, it sets the brightness."""
    allocated_bits = 8 * np.dtype(code.dtype).itemsize
    if not (scan.frames and code == IntegerEncoding(np.uint16)):
        return allocated_bits
    return min(max(scan.frames[0].bits_stored, round(high).bit_length(), 12), allocated_bits)


def _build_headers(
    scan: Scan, modality: str, object_type: str, encoding: _PixelEncoding, description: str
) -> Generator[Dataset]:
    """Yield each slice's data set, without its pixels."""
    series = None
    volumes = (
        volume for volume in _build_volume_elements(scan) for _ in range(scan.slices_per_volume)
    )
    for position, volume, source in zip(scan.positions, volumes, _read_sources(scan), strict=True):
        # The source's UIDs and values may be malformed.
        with (
            report_read_errors(source[0].source.path)
            if source
            else warnings.catch_warnings(action="ignore")
        ):
            if series is None:
                series = _build_series_elements(scan, modality, object_type, encoding, description)
                _inherit_series(series, source and source[1], object_type)
            image = Dataset()
            image.file_meta = FileMetaDataset()
            image.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
            image.update(series)  # shares its elements: replace them, and never assign to them
            if source:
                image.update(_inherit_slice(*source, object_type))
            image.update(volume)
            image.update(_build_voi(source, encoding))
            if "ImageLaterality" in image:  # the two exclude each other
                image.pop("Laterality", None)
            if _has_full_geometry(scan):
                image.ImagePositionPatient = format_decimals(position)
        yield image


def _read_sources(scan: Scan) -> Iterator[tuple[Frame, FrameAttributes] | None]:
    """Yield each slice's source frame with its attributes, or None if the source is not DICOM."""
    if not scan.frames:
        yield from repeat(None, scan.shape[0])
    groups = [list(frames) for _, frames in groupby(scan.frames, lambda frame: frame.source)]
    sources = (frames[0].source for frames in groups)
    for frames, (source, file) in zip(groups, open_sources(sources), strict=True):
        with report_read_errors(source.path):
            dataset = read_dataset(file)
            attributes = [FrameAttributes(dataset, frame.index or 0) for frame in frames]
        yield from zip(frames, attributes, strict=True)


def _build_series_elements(
    scan: Scan, modality: str, object_type: str, encoding: _PixelEncoding, description: str
) -> Dataset:
    """Build the elements that all slices share."""
    sop_class, required_elements = _SOP_CLASSES[object_type]
    now = datetime.now()
    series = Dataset()
    series.update(_REQUIRED_ELEMENTS | required_elements)  # type: ignore[arg-type]
    series.update(_build_grid_elements(scan))
    series.SpecificCharacterSet = "ISO_IR 192"
    series.SOPClassUID = sop_class
    series.Modality = modality
    series.ImageType = ["DERIVED", "SECONDARY", "AXIAL" if object_type == "CT" else "OTHER"]
    series.StudyInstanceUID = uid.generate_uid()
    series.SeriesInstanceUID = uid.generate_uid()
    series.SeriesNumber = 1000
    series.SeriesDate = series.ContentDate = now.strftime("%Y%m%d")
    series.SeriesTime = series.ContentTime = now.strftime("%H%M%S")
    encoded_description = " ".join(description.replace("\\", "/").split()).encode()
    series.SeriesDescription = encoded_description[:64].decode(errors="ignore")
    series.DerivationDescription = encoded_description[:1024].decode(errors="ignore")
    series.Manufacturer = "ddl-torch"
    series.SoftwareVersions = __version__
    rescale = IntegerEncoding(encoding.code.dtype) if encoding.is_mapped else encoding.code
    if modality == "CT" or not rescale.is_identity:
        series.RescaleSlope, series.RescaleIntercept = format_decimals(
            (rescale.slope, rescale.intercept)
        )
        series.RescaleType = "HU" if scan.units == "HU" else "US"
    if encoding.is_mapped:
        series.RealWorldValueMappingSequence = [build_value_mapping(encoding.value_map)]
    if scan.format == "jpeg":
        series.LossyImageCompression, series.LossyImageCompressionMethod = "01", "ISO_10918_1"
    return series


def _build_grid_elements(scan: Scan) -> Dataset:
    """Return the geometry that the slices share, without any placeholder of `scan`."""
    grid = Dataset()
    cosines = (*scan.directions[:, 2], *scan.directions[:, 1])
    if _has_full_geometry(scan):
        grid.ImageOrientationPatient = format_decimals(cosines)
        grid.FrameOfReferenceUID = scan.frame_of_reference_uid or uid.generate_uid()
        grid.PositionReferenceIndicator = grid.SliceThickness = None
    elif scan.orientation_known or any(frame.orientation for frame in scan.frames[:1]):
        grid.PatientOrientation = describe_orientation(cosines)
    if scan.slice_thickness_mm:
        (grid.SliceThickness,) = format_decimals([scan.slice_thickness_mm])
    if scan.spacing_known:
        grid.PixelSpacing = format_decimals(scan.spacing_mm[1:])
    if scan.frames:
        has_step = scan.frames[0].slice_mm or (scan.position_known and scan.slices_per_volume > 1)
    else:
        has_step = scan.spacing_known and (scan.position_known or scan.slices_per_volume > 1)
    if has_step and not scan.unevenness_mm:
        (grid.SpacingBetweenSlices,) = format_decimals(scan.spacing_mm[:1])
    return grid


def _inherit_series(series: Dataset, source: FrameAttributes | None, object_type: str) -> None:
    """Copy to `series` what remains true of the first source's patient, study and series."""
    if source:
        source.dataset.decode()
        keywords = [
            *_REQUIRED_ELEMENTS,
            *_SOP_CLASSES[object_type][1],
            *_INHERITED_PER_SERIES,
            "StudyInstanceUID",
        ]
        if "FrameOfReferenceUID" in series:
            keywords.append("PositionReferenceIndicator")
        if "PixelSpacing" not in series:
            keywords.append("PixelAspectRatio")
        elif not source.get_element("PixelSpacing"):
            # Equal values state that the spacing is the detector's, uncorrected for magnification.
            series.ImagerPixelSpacing = series.PixelSpacing
        for keyword in keywords:
            if keyword not in _INHERITED_PER_SLICE and (element := source.get_element(keyword)):
                series.add(element)
    if "BodyPartExamined" not in series:  # the part may be a paired one, of unknown side
        series.setdefault("Laterality", None)


def _inherit_slice(frame: Frame, source: FrameAttributes, object_type: str) -> Dataset:
    """Return the elements that name a slice's source, its acquisition and its lossy history."""
    image, reference = Dataset(), Dataset()
    reference.ReferencedSOPClassUID = frame.sop_class
    reference.ReferencedSOPInstanceUID = frame.sop_instance
    if frame.index is not None:
        reference.ReferencedFrameNumber = frame.index + 1
    image.SourceImageSequence = [reference]
    image.update(frame.lossy_history)  # type: ignore[arg-type]
    for element in filter(None, map(source.get_element, _INHERITED_PER_SLICE)):
        image.add(element)
    if laterality := source.get_values("FrameLaterality"):
        image.ImageLaterality = laterality
    if object_type == "MR":  # these values distinguish magnitude from phase, and water from fat
        image_types = source.get_values("FrameType", "ImageType")[2:]
        if image_types := [
            image_type
            for image_type in image_types
            if image_type and image_type not in TILED_IMAGE_TYPES
        ]:
            image.ImageType = ["DERIVED", "SECONDARY", *image_types]
    if source.dataset.PhotometricInterpretation == "MONOCHROME1" and frame.value_map.slope > 0:
        image.PhotometricInterpretation = "MONOCHROME1"  # HU were not inverted on reading
    return image


def _build_voi(source: tuple[Frame, FrameAttributes] | None, encoding: _PixelEncoding) -> Dataset:
    """Return the source's windows and VOI LUTs, or else a window over the values."""
    to_output = encoding.value_map.invert()
    if source:
        (frame, attributes), code = source, encoding.code
        is_signed = code.dtype is np.int16 or (code.intercept < 0 and not encoding.is_mapped)
        if voi := convert_voi(attributes, to_output.compose(frame.value_map), is_signed=is_signed):
            return voi
    return build_window(*map(to_output.apply, encoding.default_window))


def _build_volume_elements(scan: Scan) -> Iterator[Dataset]:
    """Yield each volume's timing, with an echo number and a temporal position that identify it."""
    metadata = scan.volume_metadata or (VolumeMetadata(),) * scan.volumes
    identities = {(entry.echo_number, entry.temporal_index) for entry in metadata}
    temporal_indices = [entry.temporal_index for entry in metadata]
    if len(identities) < scan.volumes:
        echo_counts: Counter[int | None] = Counter()
        for index, entry in enumerate(metadata):
            echo_counts[entry.echo_number] += 1
            temporal_indices[index] = echo_counts[entry.echo_number]
    time_point_count = len(set(temporal_indices))
    for entry, temporal_index in zip(metadata, temporal_indices, strict=True):
        volume = Dataset()
        decimals = {
            "EchoTime": entry.echo_time_ms,
            "RepetitionTime": entry.repetition_time_ms,
            "FlipAngle": entry.flip_angle_deg,
            "TemporalResolution": scan.time_step_s and 1000 * scan.time_step_s,
        }
        for keyword, value in decimals.items():
            if value is not None:
                setattr(volume, keyword, format_decimals([value]))
        if entry.echo_number is not None:
            volume.EchoNumbers = entry.echo_number
        if temporal_index is not None:
            volume.TemporalPositionIdentifier = temporal_index
            volume.NumberOfTemporalPositions = time_point_count
        yield volume


def _collect_notes(scan: Scan, modality: str, encoding: _PixelEncoding) -> Iterator[str]:
    if modality not in ("CT", "MR"):
        yield "the source is not known to be CT or MR, so the DICOM is a secondary capture"
    elif not _has_full_geometry(scan):
        yield (
            f"the source does not state the full geometry that {modality} objects require, so the "
            "DICOM is a secondary capture without patient coordinates"
        )
    if not scan.frames:
        yield "the source is not DICOM, so the series has a new study and no patient details"
    if encoding.is_mapped:
        yield (
            "values are scaled to 16-bit integers for display; RealWorldValueSlope and "
            "RealWorldValueIntercept restore them"
        )
    elif not encoding.code.is_identity:
        yield "values are stored as 16-bit integers under RescaleSlope and RescaleIntercept"
    if not _has_full_geometry(scan):
        return
    if scan.slices_per_volume > 1 and np.linalg.det(scan.directions) > 0:
        yield "the slices run against their normal, so sorting by position reverses their order"
    if abs(scan.directions[:, 1] @ scan.directions[:, 2]) > 1e-3:
        yield WarningMessage(
            "rows and columns are not at right angles, which some DICOM viewers refuse"
        )
