"""The DICOM elements that mark an image as lossy and refer to its source."""

from datetime import datetime
from typing import Any

from pydicom import Dataset

from ddl_torch import __version__
from ddl_torch.io.dicom.frames import get_element_values

_COMPRESSION_METHOD = "DDL_ARCHIVE"
# Validators allow these in an enhanced image only while it is ORIGINAL.
_ORIGINAL_ONLY_ELEMENTS = (
    *("PulseSequenceName", "MRAcquisitionType", "EchoPulseSequence", "MultipleSpinEcho"),
    *("MultiPlanarExcitation", "PhaseContrast", "VelocityEncodingAcquisitionSequence"),
    *("TimeOfFlightContrast", "SteadyStatePulseSequence", "EchoPlanarPulseSequence"),
    *("SaturationRecovery", "SpectrallySelectedSuppression", "OversamplingPhase"),
    *("GeometryOfKSpaceTraversal", "RectilinearPhaseEncodeReordering", "CoverageOfKSpace"),
    *("SegmentedKSpaceTraversal", "NumberOfKSpaceTrajectories", "BulkMotionSignalSource"),
    *("BulkMotionCompensationTechnique", "CardiacRRIntervalSpecified"),
    *("IntervalsAcquired", "IntervalsRejected"),
)


def mark_lossy(dataset: Dataset, history: dict[str, Any], ratio: float, quality: str) -> None:
    """Mark a data set as derived by lossy compression, in place.

    Args:
        dataset: The header, which must still have its original UIDs.
        history: The elements that record earlier lossy compression, by keyword.
        ratio: The compression ratio to append.
        quality: The quality setting, for DerivationDescription.
    """
    previous_history = Dataset()
    previous_history.update(history)  # type: ignore[arg-type]
    dataset.LossyImageCompression = "01"
    for suffix, value in (("Ratio", f"{ratio:.2f}"), ("Method", _COMPRESSION_METHOD)):
        keyword = "LossyImageCompression" + suffix
        setattr(dataset, keyword, [*get_element_values(previous_history, keyword), value])
    dataset.ImageType = [
        "DERIVED",
        *(get_element_values(dataset, "ImageType")[1:] or ["SECONDARY"]),
    ]
    description = f"Lossy compression by ddl-torch {__version__}, {quality}"
    if "PerFrameFunctionalGroupsSequence" in dataset or "SharedFunctionalGroupsSequence" in dataset:
        _mark_enhanced(dataset, description)
    else:
        _record_derivation(dataset, dataset, description)


def _mark_enhanced(dataset: Dataset, description: str) -> None:
    per_frame = list(dataset.get("PerFrameFunctionalGroupsSequence", []))
    shared = list(dataset.get("SharedFunctionalGroupsSequence", []))
    for group in per_frame + shared:
        for item in (item for macro in group if macro.VR == "SQ" for item in macro.value):
            if frame_types := get_element_values(item, "FrameType"):
                item.FrameType = ["DERIVED", *frame_types[1:]]
    # A macro is either shared or in every frame's group, never both.
    has_per_frame_derivation = any("DerivationImageSequence" in group for group in per_frame)
    for group in per_frame if has_per_frame_derivation or not shared else shared:
        _record_derivation(_append_item(group, "DerivationImageSequence"), dataset, description)
    study = _append_item(dataset, "SourceImageEvidenceSequence")
    series = _append_item(study, "ReferencedSeriesSequence")
    study.StudyInstanceUID = dataset.get("StudyInstanceUID")
    series.SeriesInstanceUID = dataset.get("SeriesInstanceUID")
    _set_sop_reference(_append_item(series, "ReferencedSOPSequence"), dataset)

    if removed_keywords := [keyword for keyword in _ORIGINAL_ONLY_ELEMENTS if keyword in dataset]:
        record = _append_item(dataset, "OriginalAttributesSequence")
        record.AttributeModificationDateTime = datetime.now().strftime("%Y%m%d%H%M%S")
        record.ModifyingSystem, record.SourceOfPreviousValues = "ddl-torch", None
        record.ReasonForTheAttributeModification = "CORRECT"
        original_values = _append_item(record, "ModifiedAttributesSequence")
        for keyword in removed_keywords:
            original_values.add(dataset[keyword])
            del dataset[keyword]


def _record_derivation(target: Dataset, source: Dataset, description: str) -> None:
    previous_description = str(target.get("DerivationDescription") or "")[:900]
    target.DerivationDescription = (
        f"{previous_description}; {description}" if previous_description else description
    )
    _set_code(_append_item(target, "DerivationCodeSequence"), "113040", "Lossy Compression")
    _set_sop_reference(reference := _append_item(target, "SourceImageSequence"), source)
    purpose = _append_item(reference, "PurposeOfReferenceCodeSequence")
    _set_code(purpose, "121320", "Uncompressed predecessor")


def _append_item(dataset: Dataset, keyword: str) -> Dataset:
    setattr(dataset, keyword, [*dataset.get(keyword, []), item := Dataset()])
    return item


def _set_sop_reference(item: Dataset, source: Dataset) -> None:
    for keyword in ("SOPClassUID", "SOPInstanceUID"):
        source_uid = source.get(keyword) or source.file_meta.get("MediaStorage" + keyword)
        setattr(item, "Referenced" + keyword, source_uid)


def _set_code(item: Dataset, value: str, meaning: str) -> None:
    item.CodeValue, item.CodingSchemeDesignator, item.CodeMeaning = value, "DCM", meaning
