"""Headers for lossy files, which distinguish them from their originals."""

import secrets
import struct
import uuid
from dataclasses import dataclass, field
from io import BytesIO

from pydicom import Dataset, uid

from ddl_torch.archive.dicom.lossy_attributes import mark_lossy
from ddl_torch.archive.images import ImageFile
from ddl_torch.archive.quality import Quality
from ddl_torch.io.dicom.frames import read_dataset
from ddl_torch.io.files.opening import report_read_errors

_INVALIDATED_ELEMENTS = (
    "SmallestImagePixelValue",
    "LargestImagePixelValue",
    "SmallestPixelValueInSeries",
    "LargestPixelValueInSeries",
    "DigitalSignaturesSequence",
    "MACParametersSequence",
    "ExtendedOffsetTable",
    "ExtendedOffsetTableLengths",
    "EncapsulatedPixelDataValueTotalLength",
    "PixelData",
)
_SHARED_UIDS = "SeriesInstanceUID", "ConcatenationUID", "SOPInstanceUIDOfConcatenationSource"


@dataclass(frozen=True)
class LossyDerivation:
    """The quality and the random UID namespace of one packing operation.

    Attributes:
        quality: The requested quality.
    """

    quality: Quality
    _namespace: uuid.UUID = field(default_factory=uuid.uuid4)

    def derive_uid(self, *origin: object) -> uid.UID:
        """Derive a UID that is reproducible within this derivation and unique to it.

        Args:
            *origin: Values that identify the source, such as its UID or file name.

        Returns:
            A UUID-derived UID under the root 2.25.
        """
        return uid.UID(f"2.25.{uuid.uuid5(self._namespace, ascii(origin)).int}")

    def build_head_and_tail(
        self, image: ImageFile, copy_id: str, ratio: float
    ) -> tuple[bytes, bytes]:
        """Build the non-pixel bytes of the lossy version of a file.

        Args:
            image: The original DICOM or NIfTI file.
            copy_id: `SliceStack.copy_id`, so that copies of one series get different UIDs.
            ratio: The compression ratio to record in a DICOM header.

        Returns:
            The bytes before the pixel data, and those after it.
        """
        with report_read_errors(image.entry.path), image.entry.path.open("rb") as file:
            if not image.frames:
                from ddl_torch.io.image.nifti import parse_header, wrap_gzip

                with wrap_gzip(file, image.entry.path) as data:
                    head = data.read(image.offset)
                header = parse_header(BytesIO(head))
                header["descrip"] = f"lossy {self.quality}; ".encode() + header["descrip"].item()
                return header.binaryblock + head[len(header.binaryblock) :], b""
            dataset = read_dataset(file, include_pixels=True, defer_size=1 << 16)
            for keyword in _INVALIDATED_ELEMENTS:
                if keyword in dataset:
                    delattr(dataset, keyword)
            mark_lossy(dataset, image.frames[0].lossy_history, ratio, str(self.quality))
            self._replace_uids(dataset, image, copy_id)
            return _serialise_around_pixels(dataset, image)

    def _replace_uids(self, dataset: Dataset, image: ImageFile, copy_id: str) -> None:
        dataset.SeriesInstanceUID = image.frames[0].series.uid
        for keyword in filter(dataset.__contains__, _SHARED_UIDS):
            setattr(dataset, keyword, self.derive_uid(str(dataset.get(keyword)), copy_id))
        meta = dataset.file_meta
        dataset.SOPInstanceUID = meta.MediaStorageSOPInstanceUID = self.derive_uid(image.entry.name)


def _serialise_around_pixels(dataset: Dataset, image: ImageFile) -> tuple[bytes, bytes]:
    if image.compressed:
        dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
        dataset.pop("IconImageSequence", None)  # it may be compressed too
    # A random placeholder marks the position of the pixel data, which may be a gigabyte.
    placeholder, padding = secrets.token_bytes(32), bytes(image.pixel_bytes % 2)
    dataset.add_new("PixelData", "OW" if image.dtype.itemsize == 2 else "OB", placeholder)
    dataset.preamble = None  # it may hold a TIFF header, with offsets
    dataset.save_as(buffer := BytesIO(), enforce_file_format=True)
    head, tail = buffer.getvalue().split(placeholder)
    byte_order = "<" if dataset.file_meta.TransferSyntaxUID.is_little_endian else ">"
    return head[:-4] + struct.pack(
        byte_order + "I", image.pixel_bytes + len(padding)
    ), padding + tail
