"""PNG, JPEG and other single raster images, through Pillow, and libpng for 16-bit colour."""

import json
import zlib
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any

import imagecodecs
import numpy as np
from PIL import ExifTags, Image, ImageMode, ImageOps, PngImagePlugin

from ddl_torch.io.files.opening import Decoder, Source, read_raw_planes, stream_slices
from ddl_torch.io.image.channels import ALPHA_NOTE, LUMA_NOTE, count_channels, has_alpha, has_colour
from ddl_torch.io.image.jpeg_integrity import require_intact_jpeg
from ddl_torch.io.image.quantisation import IntegerEncoding, has_integer_values
from ddl_torch.io.image.scan_record import RECORD_KEY, build_scan_record, decode_volume_metadata
from ddl_torch.io.scan import NO_SPACING_NOTE, Scan
from ddl_torch.messages import WarningMessage

CMYK_NOTE = "CMYK is turned to RGB without a colour profile, so colours may shift"

# Pillow detects formats by content, and would pass PostScript under any name to an interpreter.
_FORMATS = ("PNG", "JPEG", "BMP", "PPM", "WEBP", "GIF", "TIFF", "JPEG2000")
_PNG_HEADER_BYTES = 33  # the signature and the first chunk


def build_raster_scan(
    source: Source,
    decode: Decoder,
    record: dict[str, Any],
    *,
    format: str,
    shape: tuple[int, int, int],
    dtype: np.dtype,
    channels: int,
    icc_profile: bytes | None,
    orientation: int,
    notes: list[str],
    is_rescaled: bool,
    volume_count: int = 1,
) -> Scan:
    """Build the scan of a raster image or TIFF stack, with unknown orientation and position.

    Args:
        source: The file or zip member.
        decode: Yields the oriented planes of the open file.
        record: The metadata, with the keys of `scan_record`.
        format: The value of `Scan.format`.
        shape: The stored (pages, rows, columns), before `orientation` is applied.
        dtype: The type of the stored numbers.
        channels: The number of stored channels, from 1 to 4.
        icc_profile: The embedded colour profile, if any.
        orientation: The EXIF orientation, from 1 to 8.
        notes: Format-specific messages for the user.
        is_rescaled: Whether `decode` applies a slope, an intercept or a calibration.
        volume_count: The number of volumes that the pages form.
    """
    notes = [LUMA_NOTE] * has_colour(channels) + [ALPHA_NOTE] * has_alpha(channels) + notes
    if orientation in range(2, 9):
        notes.append("the image is rotated or flipped by its EXIF orientation")
    slice_spacing, row_spacing, column_spacing = map(float, record.get("spacing_mm", (1, 1, 1)))
    is_8_bit = dtype in (np.uint8, np.bool_) and not is_rescaled
    return Scan(
        path=source.path,
        shape=(shape[0], shape[2], shape[1]) if orientation in range(5, 9) else shape,
        format=format,
        dtype=dtype.newbyteorder("="),
        spacing_mm=(slice_spacing, row_spacing, column_spacing),
        modality=record.get("modality"),
        units="grey" if is_8_bit else record.get("units"),
        notes=(*notes, *([] if "spacing_mm" in record else [NO_SPACING_NOTE])),
        volumes=volume_count,
        volume_metadata=decode_volume_metadata(record, volume_count),
        time_step_s=record.get("time_step_s") or None,
        spacing_known="spacing_mm" in record,
        orientation_known=False,
        position_known=False,
        rescaled=is_rescaled,
        files=(source.file,),
        stored_channels=channels,
        icc_profile=icc_profile,
        reader=partial(stream_slices, [(source, decode)]),
    )


def read_header(source: Source, file: IO[bytes]) -> Scan:
    """Read the header of a raster image.

    Args:
        source: The file or zip member.
        file: Its open binary file, at its start.

    Returns:
        A scan of one slice: the first frame.

    Raises:
        ValueError: The content is not in a supported format.
    """
    try:
        image = Image.open(file, formats=_FORMATS)
    except Image.UnidentifiedImageError:
        raise ValueError("it is not a picture") from None
    record = json.loads(image.info.get(RECORD_KEY, "{}"))
    notes: list[str] = [CMYK_NOTE] if image.mode == "CMYK" else []
    if image.has_transparency_data and not has_alpha(_count_image_channels(image)):
        notes.append(ALPHA_NOTE)
    # The further frames of a camera's MPO file are previews and gain maps.
    if getattr(image, "is_animated", False) and image.format != "MPO":
        notes.append(
            WarningMessage("only the first frame is read; save the frames as a TIFF stack")
        )
    # Pillow widens a 16-bit PGM to its 32-bit mode.
    is_16_bit = _is_16_bit_multichannel(image) or (image.format, image.mode) == ("PPM", "I")
    return build_raster_scan(
        source,
        partial(_decode_planes, record.get("slope", 1.0), record.get("intercept", 0.0)),
        record,
        format=str(image.format).lower(),
        shape=(1, image.height, image.width),
        dtype=np.dtype(np.uint16 if is_16_bit else ImageMode.getmode(image.mode).typestr),
        channels=_count_image_channels(image),
        icc_profile=image.info.get("icc_profile"),
        orientation=_get_orientation(image),
        notes=notes,
        is_rescaled="slope" in record,
    )


def _get_orientation(image: Image.Image) -> int:
    # The PNG class's own getexif decodes the pixels.
    return Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)


def _is_16_bit_multichannel(image: Any) -> bool:
    """Return whether the image has several 16-bit channels, which Pillow would truncate to 8."""
    if image.format == "PPM" and image.mode == "RGB":
        return image.tile[0].codec_name == "ppm" and image.tile[0].args[-1] > 255
    return image.format == "PNG" and image.mode.startswith("RGB") and ";16" in image.tile[0].args


def _count_image_channels(image: Image.Image) -> int:
    is_high_depth = image.mode.startswith(("I", "F"))  # Pillow has no such mode with alpha
    is_colour = Image.getmodebase(image.mode) != "L"
    return count_channels(colour=is_colour, alpha=image.has_transparency_data and not is_high_depth)


def decode_pixels(image: Image.Image) -> np.ndarray:
    """Decode the current frame of an image, and apply its EXIF orientation.

    Args:
        image: An open Pillow image.

    Returns:
        (rows, columns) or (rows, columns, channels), as defined in `io.image.channels`.
    """
    if _get_orientation(image) != 1:
        image = ImageOps.exif_transpose(image)
    grey_mode = "L" if image.mode == "1" else image.mode
    return np.asarray(
        image.convert((grey_mode, "LA", "RGB", "RGBA")[_count_image_channels(image) - 1])
    )


def apply_orientation(plane: np.ndarray, orientation: int) -> np.ndarray:
    """Transpose and flip a stored plane to its display orientation.

    Args:
        plane: (rows, columns, ...), as it is stored.
        orientation: The EXIF or TIFF orientation, from 1 to 8.

    Returns:
        A view of `plane`. Orientations 5 to 8 swap its rows and columns.
    """
    plane = plane.swapaxes(0, 1) if orientation in range(5, 9) else plane
    plane = plane[::-1] if orientation in (3, 4, 7, 8) else plane
    return plane[:, ::-1] if orientation in (2, 3, 6, 7) else plane


def _decode_planes(slope: float, intercept: float, file: IO[bytes]) -> Iterator[np.ndarray]:
    _require_intact_image(file)
    image = Image.open(file, formats=_FORMATS)
    plane = (
        apply_orientation(_decode_16_bit_multichannel(image, file), _get_orientation(image))
        if _is_16_bit_multichannel(image)
        else decode_pixels(image)
    )
    yield plane * np.float64(slope) + intercept


def _require_intact_image(file: IO[bytes]) -> None:
    """Run the checks that Pillow omits while it decodes, such as that of PNG's checksums."""
    image = Image.open(file, formats=_FORMATS)
    if image.format in ("JPEG", "MPO"):
        file.seek(0)
        require_intact_jpeg(file.read())
    else:
        image.verify()


def _decode_16_bit_multichannel(image: Any, file: IO[bytes]) -> np.ndarray:
    if image.format == "PNG":
        file.seek(0)
        return imagecodecs.png_decode(file.read())
    file.seek(image.tile[0].offset)
    (plane,) = read_raw_planes(file, (1, image.height, image.width, 3), np.dtype(">u2"))
    return plane * (65535 / image.tile[0].args[-1])


def write(path: Path, scan: Scan, slices: Iterable[np.ndarray], description: str) -> list[str]:
    """Write one slice as a PNG of 8 or 16 bits.

    Args:
        path: The output file.
        scan: The header of the output.
        slices: Exactly one slice, (rows, columns) or (rows, columns, channels).
        description: Free text for the Description chunk.

    Returns:
        A note with the slope and intercept, if the values are scaled.
    """
    (plane,) = slices
    record, notes = build_scan_record(scan), []
    if not (encoding := _choose_encoding(scan, plane)).is_identity:
        record |= {"slope": encoding.slope, "intercept": encoding.intercept}
        notes.append(
            f"the PNG is scaled to 16 bits: value = {encoding.slope:g} * stored "
            f"{encoding.intercept:+g}; ddl undoes this on reading, other programs do not"
        )
    png_info = PngImagePlugin.PngInfo()
    png_info.add_text("Description", description)
    png_info.add_text(RECORD_KEY, json.dumps(record))
    if profile := scan.applicable_icc_profile:
        png_info.add(b"iCCP", b"ICC Profile\0\0" + zlib.compress(profile))
    encoded = imagecodecs.png_encode(np.ascontiguousarray(encoding.encode(plane)))
    with path.open("wb") as file:
        file.write(encoded[:_PNG_HEADER_BYTES])
        for name, contents, _ in png_info.chunks:
            PngImagePlugin.putchunk(file, name, contents)
        file.write(encoded[_PNG_HEADER_BYTES:])
    return notes


def _choose_encoding(scan: Scan, plane: np.ndarray) -> IntegerEncoding:
    """Keep the levels of a raster source, and scale all other values to the 16-bit range."""
    if scan.is_stored_unscaled(np.uint8):
        return IntegerEncoding(np.uint8)
    # Viewers apply a window to DICOM and NIfTI, so their values rarely fill 16 bits.
    if scan.is_stored_unscaled(np.uint16) and scan.format not in ("dicom", "nifti"):
        return IntegerEncoding(np.uint16)
    low, high = float(plane.min()), float(plane.max())
    if has_integer_values(plane) and high - low <= 65535:
        # A power of two keeps integers exact.
        return IntegerEncoding(np.uint16, 2.0 ** (max(int(high - low), 1).bit_length() - 16), low)
    return IntegerEncoding.from_range(low, high)
