"""The XML header that ISMRMRD and fastMRI files share."""

from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element, fromstring

from ddl_torch.errors import InputError
from ddl_torch.io.arrays.lazy_array import LazyArray
from ddl_torch.io.files.opening import report_read_errors
from ddl_torch.io.mri.grid import EncodingExtent
from ddl_torch.io.mri.sequence_parameters import SequenceParameters


class Encoding(NamedTuple):
    """One encoding space of an ISMRMRD header.

    Attributes:
        extents: The slice, phase and readout axes.
        centres: The partition and line index of DC.
        trajectory: The trajectory type, such as "cartesian".
        multiband_factor: The number of simultaneous slices, or 0 if not stated.
        calibration: The parallel imaging calibration mode, such as "separate".
    """

    extents: tuple[EncodingExtent, ...]
    centres: tuple[int, ...]
    trajectory: str
    multiband_factor: int
    calibration: str


class IsmrmrdHeader(NamedTuple):
    """The parsed fields of an ISMRMRD XML header.

    Attributes:
        encodings: The encoding spaces; at least one.
        subject: The patient ID, if stated.
        vendor: The scanner's manufacturer, or an empty string.
        sequence: Echo times, repetition times and flip angles.
        frame_of_reference_uid: The DICOM frame of reference, or an empty string.
    """

    encodings: list[Encoding]
    subject: str | None
    vendor: str
    sequence: SequenceParameters
    frame_of_reference_uid: str


def parse_xml_header(xml_dataset: LazyArray) -> IsmrmrdHeader:
    """Parse an ISMRMRD XML header.

    Args:
        xml_dataset: The dataset that holds the XML text.

    Returns:
        The fields that reconstruction and output need.

    Raises:
        InputError: The XML is malformed, declares a document type or has no valid encoding space.
    """
    text = xml_dataset.read_string().strip("\0")
    with report_read_errors(xml_dataset.path):
        # Rejecting these declarations prevents entity expansion attacks.
        if "<!DOCTYPE" in text or "<!ENTITY" in text:
            raise ValueError("its XML header declares a document type")
        root = fromstring(text)
        encodings = [_parse_encoding(element) for element in root.iterfind("{*}encoding")]
        if not encodings:
            raise ValueError("its XML header has no encoding space")
    return IsmrmrdHeader(
        encodings,
        subject=_find_text(root, "subjectInformation/patientID") or None,
        vendor=_find_text(root, "acquisitionSystemInformation/systemVendor"),
        sequence=SequenceParameters(
            *(_parse_sequence_values(root, name) for name in ("TE", "TR", "flipAngle_deg"))
        ),
        frame_of_reference_uid=_find_text(root, "measurementInformation/frameOfReferenceUID"),
    )


def require_supported_encoding(path: Path, trajectory: str, multiband_factor: int) -> None:
    """Reject non-Cartesian and multiband scans.

    Args:
        path: The file, for the error message.
        trajectory: The trajectory type.
        multiband_factor: The number of simultaneously excited slices.

    Raises:
        InputError: `trajectory` is not "cartesian", or `multiband_factor` exceeds 1.
    """
    if trajectory != "cartesian":
        raise InputError(
            f"{path} has the trajectory {trajectory}, and only Cartesian lines are read; "
            "regrid it elsewhere and save Cartesian k-space."
        )
    if multiband_factor > 1:
        raise InputError(
            f"{path} is a multiband scan of {multiband_factor} slices at once, which is not read; "
            "separate its slices elsewhere."
        )


def _find_text(element: Element, path: str) -> str:
    return element.findtext("/".join("{*}" + name for name in path.split("/")), "").strip()


def _parse_sequence_values(root: Element, name: str) -> tuple[float, ...]:
    """Return no values if one is not a number: the reconstruction does not depend on them."""
    elements = root.iterfind(f"{{*}}sequenceParameters/{{*}}{name}")
    try:
        return tuple(float(element.text or "") for element in elements)
    except ValueError:
        return ()


def _parse_encoding(element: Element) -> Encoding:
    def parse_number(path: str) -> float:
        return float(_find_text(element, path) or 0)

    extents = []
    for axis in "zyx":
        encoded_size = int(parse_number(f"encodedSpace/matrixSize/{axis}")) or int(axis == "z")
        recon_size = int(parse_number(f"reconSpace/matrixSize/{axis}")) or encoded_size
        if min(encoded_size, recon_size) < 1:
            raise ValueError(f"its XML header gives no matrix size along {axis}")
        fovs_mm = [
            parse_number(f"{space}Space/fieldOfView_mm/{axis}") for space in ("encoded", "recon")
        ]
        extents.append(EncodingExtent(encoded_size, fovs_mm[0], recon_size, fovs_mm[1]))
    # Writers leave a centre at 0 if they do not know it.
    centres = (
        int(parse_number(f"encodingLimits/kspace_encoding_step_{step}/center"))
        or extent.encoded_size // 2
        for step, extent in zip((2, 1), extents, strict=False)
    )
    return Encoding(
        tuple(extents),
        tuple(centres),
        trajectory=_find_text(element, "trajectory").lower().replace("epi", "EPI") or "cartesian",
        multiband_factor=int(parse_number("parallelImaging/multiband/multiband_factor")),
        calibration=_find_text(element, "parallelImaging/calibrationMode"),
    )
