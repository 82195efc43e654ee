"""Siemens' mosaics and United Imaging's grids, which tile a volume's slices into one image."""

import math
from contextlib import suppress
from dataclasses import replace

import numpy as np
from pydicom import Dataset
from pydicom.values import convert_SQ

from ddl_torch.io.dicom.attributes import FrameAttributes, get_element_values
from ddl_torch.io.dicom.frames import Frame
from ddl_torch.io.dicom.geometry import read_orientation
from ddl_torch.messages import WarningMessage

TILED_IMAGE_TYPES = {"MOSAIC": "Siemens mosaic", "VFRAME": "United Imaging grid"}
_UIH_FRAME_SEQUENCE = 0x0065, 0x1051


def split_mosaic(frames: list[Frame], dataset: Dataset) -> list[Frame]:
    """Split a tiled image into one frame per tile.

    Args:
        frames: The frames of one file.
        dataset: That file's header.

    Returns:
        One frame per tile; or the single frame with a warning if no private header locates the
        tiles. The frames of any other file are returned unchanged.
    """
    image_type = next(filter(TILED_IMAGE_TYPES.get, get_element_values(dataset, "ImageType")), None)
    if image_type is None or len(frames) > 1:
        return frames
    (frame,), layout_name = frames, TILED_IMAGE_TYPES[image_type]
    locate_tiles = _locate_siemens_tiles if image_type == "MOSAIC" else _locate_uih_tiles
    tiles = locate_tiles(frame, dataset)
    if not tiles:
        warning = WarningMessage(
            f"a {layout_name} is read as one slice, since no private header locates its tiles; "
            "export it again with its private elements"
        )
        return [replace(frame, notes=(*frame.notes, warning))]
    return [
        replace(tile, notes=(*frame.notes, f"each {layout_name} is cut into its slices"))
        for tile in tiles
    ]


def _locate_siemens_tiles(frame: Frame, dataset: Dataset) -> list[Frame]:
    from nibabel.nicom.dicomwrappers import MosaicWrapper, wrapper_from_data

    mosaic = wrapper_from_data(dataset)
    if not (isinstance(mosaic, MosaicWrapper) and frame.position and frame.slice_mm):
        return []
    distances = frame.slice_mm * np.arange(mosaic.image_shape[2])
    positions = mosaic.image_position + np.outer(distances, mosaic.slice_normal)
    return _split_frame(frame, positions.tolist(), mosaic.mosaic_size, mosaic.mosaic_size)


def _locate_uih_tiles(frame: Frame, dataset: Dataset) -> list[Frame]:
    """Read the tile positions from the private sequence, whose items are in row-major order."""
    items = dataset[_UIH_FRAME_SEQUENCE].value if _UIH_FRAME_SEQUENCE in dataset else None
    if isinstance(items, bytes):  # implicit VR does not identify a private sequence
        with suppress(OSError, EOFError):
            items = convert_SQ(items, is_implicit_VR=True, is_little_endian=True)
    tiles = [FrameAttributes(item, 0) for item in items or [] if isinstance(item, Dataset)]
    positions = [list(tile.get_numbers(3, "ImagePositionPatient")) for tile in tiles]
    if not (positions and all(positions)):
        return []
    frame = replace(frame, orientation=frame.orientation or read_orientation(tiles[0]))
    column_count = math.ceil(math.sqrt(len(tiles)))
    return _split_frame(frame, positions, math.ceil(len(tiles) / column_count), column_count)


def _split_frame(
    frame: Frame, positions: list[list[float]], row_count: int, column_count: int
) -> list[Frame]:
    """Split into a grid of `row_count` x `column_count` tiles, or none if it does not divide."""
    if frame.series.size[0] % row_count or frame.series.size[1] % column_count:
        return []
    rows, columns = frame.series.size[0] // row_count, frame.series.size[1] // column_count
    series = replace(frame.series, size=(rows, columns))
    return [
        replace(
            frame,
            series=series,
            corner=(index // column_count * rows, index % column_count * columns),
            position=tuple(position),
        )
        for index, position in enumerate(positions)
    ]
