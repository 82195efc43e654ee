"""The position and orientation of a DICOM frame."""

import numpy as np
from pydicom.tag import Tag

from ddl_torch.io.dicom.attributes import FrameAttributes

_TIME_INCREMENTS = {Tag("FrameTime"), Tag("FrameTimeVector")}


def read_orientation(attributes: FrameAttributes) -> tuple[float, ...]:
    """Read the ImageOrientationPatient of a frame.

    Args:
        attributes: The frame's attributes.

    Returns:
        The six direction cosines, or () unless they span a plane.
    """
    cosines = attributes.get_numbers(6, "ImageOrientationPatient")
    return cosines if cosines and _compute_normal(cosines) != (0, 0, 0) else ()


def _compute_normal(cosines: tuple[float, ...]) -> tuple[float, float, float]:
    a, b, c, d, e, f = cosines
    return b * f - c * e, c * d - a * f, a * e - b * d


def read_position(attributes: FrameAttributes, frame_count: int) -> tuple[tuple[float, ...], bool]:
    """Read the position of a frame, or derive it from that of the first frame.

    Args:
        attributes: The frame's attributes.
        frame_count: The number of frames in its file.

    Returns:
        The centre of its first pixel in LPS mm, or () if the file does not determine it; and
        whether the file stacks its frames against their normal.
    """
    position = attributes.get_numbers(3, "ImagePositionPatient")
    is_per_frame = any("ImagePositionPatient" in macro for macro in attributes.macros)
    if not position or frame_count == 1 or is_per_frame:
        return position, False
    if _TIME_INCREMENTS.intersection(attributes.get_values("FrameIncrementPointer")):
        return position, False
    # ImagePositionPatient is that of the first frame, and the others follow along the normal.
    orientation = read_orientation(attributes)
    if offsets := attributes.get_numbers(frame_count, "GridFrameOffsetVector"):
        distance, step = offsets[attributes.index] - offsets[0], offsets[-1] - offsets[0]
    else:
        # The sign of SpacingBetweenSlices is the direction of stacking (PS3.3, C.8.4.15).
        (step,) = attributes.get_numbers(1, "SpacingBetweenSlices", "SliceThickness") or (0.0,)
        slice_numbers = attributes.get_numbers(frame_count, "SliceVector")
        distance = step * (
            slice_numbers[attributes.index] - 1 if slice_numbers else attributes.index
        )
    if not (orientation and step):
        return (), False
    normal = np.array(_compute_normal(orientation))
    return tuple((position + distance * normal / np.linalg.norm(normal)).tolist()), step < 0


def describe_orientation(cosines: tuple[float, ...]) -> list[str]:
    """Convert direction cosines to anatomical direction letters.

    Args:
        cosines: The six values of ImageOrientationPatient.

    Returns:
        The two values of PatientOrientation, such as ["L", "P"].
    """
    return [
        "".join(
            ("LPH" if direction[axis] > 0 else "RAF")[axis]
            for axis in np.argsort(-np.abs(direction))
            if abs(direction[axis]) > 1e-3
        )
        for direction in np.reshape(cosines, (2, 3))
    ]
