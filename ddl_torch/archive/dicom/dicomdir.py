"""Updating of a DICOMDIR with the new UIDs of lossy files."""

from collections import defaultdict
from collections.abc import Mapping, MutableSequence
from copy import deepcopy
from io import BytesIO

import pydicom
from pydicom import Dataset, uid

from ddl_torch.archive.dicom.derived_headers import LossyDerivation
from ddl_torch.archive.images import SliceStack
from ddl_torch.archive.listing import ListingEntry
from ddl_torch.io.dicom.frames import get_element_values
from ddl_torch.io.files.opening import report_read_errors

_NEXT_RECORD_OFFSET, _CHILD_RECORD_OFFSET = (
    "OffsetOfTheNextDirectoryRecord",
    "OffsetOfReferencedLowerLevelDirectoryEntity",
)
_OFFSET_KEYWORDS = (
    "OffsetOfTheFirstDirectoryRecordOfTheRootDirectoryEntity",
    "OffsetOfTheLastDirectoryRecordOfTheRootDirectoryEntity",
    *(_NEXT_RECORD_OFFSET, _CHILD_RECORD_OFFSET),
)


def update_dicomdir(
    entry: ListingEntry, lossy_stacks: list[SliceStack], derivation: LossyDerivation
) -> bytes | None:
    """Update the records of a DICOMDIR that refer to lossy files.

    Args:
        entry: The DICOMDIR file.
        lossy_stacks: The stacks that are encoded with loss.
        derivation: The generator of their new UIDs.

    Returns:
        The new file contents, or None if no record refers to a lossy file.

    Raises:
        InputError: If the DICOMDIR cannot be read.
    """
    root = entry.name[: -len("DICOMDIR")]
    # Discs are often mounted in lower case.
    images_by_name = {
        image.entry.name.removeprefix(root).upper(): (image, stack.copy_id)
        for stack in lossy_stacks
        if stack.images[0].frames
        for image in stack.images
        if image.entry.name.startswith(root)
    }
    with report_read_errors(entry.path):
        directory = pydicom.dcmread(entry.path)
        records, series_uid_by_offset = directory.DirectoryRecordSequence, {}
        for record in records:
            if match := images_by_name.get(
                "/".join(get_element_values(record, "ReferencedFileID")).upper()
            ):
                image, copy_id = match
                series_uid = derivation.derive_uid(image.frames[0].series.uid, copy_id)
                series_uid_by_offset[record.seq_item_tell] = series_uid
                record.ReferencedSOPInstanceUIDInFile = derivation.derive_uid(image.entry.name)
                if image.compressed:
                    record.ReferencedTransferSyntaxUIDInFile = uid.ExplicitVRLittleEndian
                if image_types := get_element_values(record, "ImageType"):
                    record.ImageType = ["DERIVED", *image_types[1:]]
        if not series_uid_by_offset:
            return None
        _regroup_series(records, series_uid_by_offset)
        directory.file_meta.MediaStorageSOPInstanceUID = derivation.derive_uid(entry.name)
        return _serialise_with_new_offsets(directory)


def _regroup_series(
    records: MutableSequence[Dataset], series_uid_by_offset: Mapping[int, str]
) -> None:
    """Split each series record by the new series UIDs of its images. A scout keeps the old UID."""
    records_by_offset = {record.seq_item_tell: record for record in records}
    for series in [record for record in records if record.DirectoryRecordType == "SERIES"]:
        groups, offset = defaultdict(list), series.get(_CHILD_RECORD_OFFSET)
        while offset:
            image = records_by_offset.pop(offset)
            groups[series_uid_by_offset.get(offset, series.SeriesInstanceUID)].append(image)
            offset = image.get(_NEXT_RECORD_OFFSET)
        for group_index, (series_uid, images) in enumerate(groups.items()):
            if group_index:
                records.append(new_record := deepcopy(series))
                new_record.seq_item_tell = max(record.seq_item_tell for record in records) + 1
                setattr(series, _NEXT_RECORD_OFFSET, new_record.seq_item_tell)
                series = new_record
            series.SeriesInstanceUID = series_uid
            offsets = [image.seq_item_tell for image in images]
            setattr(series, _CHILD_RECORD_OFFSET, offsets[0])
            for image, next_offset in zip(images, [*offsets[1:], 0], strict=True):
                setattr(image, _NEXT_RECORD_OFFSET, next_offset)


def _serialise_with_new_offsets(directory: Dataset) -> bytes:
    """Serialise `directory`, with the byte offsets of its records corrected for the new UIDs."""
    records = directory.DirectoryRecordSequence
    new_records = pydicom.dcmread(BytesIO(_serialise_dataset(directory))).DirectoryRecordSequence
    new_offsets = {
        old.seq_item_tell: new.seq_item_tell for old, new in zip(records, new_records, strict=True)
    }
    for dataset in (directory, *records):
        for keyword in filter(dataset.get, _OFFSET_KEYWORDS):
            setattr(dataset, keyword, new_offsets[dataset.get(keyword)])
    return _serialise_dataset(directory)


def _serialise_dataset(directory: Dataset) -> bytes:
    directory.save_as(buffer := BytesIO())
    return buffer.getvalue()
