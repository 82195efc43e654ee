"""Reading and writing of TIFF images and stacks."""

import logging
import math
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import tifffile
from PIL import Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from ddl_torch.io.files import limits
from ddl_torch.io.files.opening import NotAScanError, Source, read_raw_planes
from ddl_torch.io.image.channels import count_channels, get_opaque_alpha, has_alpha, has_colour
from ddl_torch.io.image.jpeg_integrity import ZEROED_SECTOR, require_intact_jpeg
from ddl_torch.io.image.quantisation import IntegerEncoding
from ddl_torch.io.image.raster import CMYK_NOTE, apply_orientation, build_raster_scan, decode_pixels
from ddl_torch.io.image.scan_record import RECORD_KEY, build_scan_record
from ddl_torch.io.image.tiff_metadata import order_planes, read_calibration, read_record
from ddl_torch.io.scan import Scan
from ddl_torch.messages import WarningMessage

_GREY_PHOTOMETRICS = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)
_CODECS_WITHOUT_ZERO_RUNS = (COMPRESSION.LZW, COMPRESSION.CCITTFAX4)  # and without a checksum
_MAX_CLASSIC_BYTES = 2**32 - 2**25  # Offsets have 32 bits; the margin is for the first page's tags.
_PAGE_TAG_BYTES = 1024  # an upper bound for each further page
_MAX_RATIONAL = 2**32 - 1

# tifffile logs each fault, which would duplicate the error that we raise for it.
tifffile.logger().addHandler(logging.NullHandler())


def read_header(source: Source, file: IO[bytes]) -> Scan:
    """Read the header of a TIFF image, stack or hyperstack.

    Args:
        source: The file or zip member.
        file: Its open binary file, at its start.

    Raises:
        NotAScanError: The pixels are complex, or the pages differ in size or type.
        EOFError: Pages are missing.
    """
    with _open_tiff(file, source.path.name) as tiff:
        limits.PART_COUNT.check(len(tiff.pages), source.path)
        pages = _list_pages(tiff)
        first_page = pages[0]
        # Extra channels and the overhang of tiles are decoded too.
        decoded_size = max(max(page.size, math.prod(page.chunks)) for page in pages)
        limits.SLICE_PIXELS.check(decoded_size // min(first_page.samplesperpixel, 4), source.path)
        if len({(page.shape, page.dtype) for page in pages}) > 1:
            raise NotAScanError("its pages differ in size or type; save each separately")
        if first_page.dtype.kind == "c":
            raise NotAScanError("its pixels are complex; save k-space as .npy")
        limits.FILE_COUNT.check(tiff.series[0].size // first_page.size, source.path)
        indices, calibration = order_planes(tiff, pages), read_calibration(tiff)
        channels, dtype = _count_page_channels(first_page), first_page.dtype
        notes: list[str] = [CMYK_NOTE] if first_page.photometric == PHOTOMETRIC.SEPARATED else []
        if len(first_page.extrasamples) > has_alpha(channels):
            notes.append(WarningMessage("extra channels are dropped; save them as pages"))
        if channels > 1 and dtype.itemsize > 1 and _needs_pillow(first_page):
            dtype = np.dtype(np.uint8)
            notes.append(WarningMessage("16-bit colour other than RGB is read at 8 bits"))
        if calibration is None:
            notes.append(
                WarningMessage(
                    "ImageJ's calibration is not a polynomial, and the stored numbers are read; "
                    "convert the image to 32 bits in ImageJ to apply it"
                )
            )
        return build_raster_scan(
            source,
            partial(_decode_planes, source.path.name, indices.ravel(), calibration or ()),
            read_record(tiff),
            format="tiff",
            shape=(indices.size, first_page.imagelength, first_page.imagewidth),
            dtype=dtype,
            channels=1 if calibration else channels,
            icc_profile=first_page.tags.valueof("InterColorProfile"),
            orientation=_get_orientation(first_page),
            notes=notes,
            volume_count=len(indices),
            is_rescaled=bool(calibration),
        )


def _open_tiff(file: IO[bytes], name: str) -> tifffile.TiffFile:
    """Open only this file, although an OME description may refer to others."""
    return tifffile.TiffFile(file, name=name, _multifile=False)


def _list_pages(tiff: tifffile.TiffFile) -> list[Any]:
    pages = [page.aspage() for page in tiff.pages]
    # tifffile only logs a broken chain of pages, and carries on with those before the break.
    tiff.filehandle.seek(tiff.pages.next_page_offset or 0)
    if not pages or tiff.filehandle.read(tiff.tiff.offsetsize) != bytes(tiff.tiff.offsetsize):
        raise EOFError(f"it is truncated after {len(pages)} pages")
    return [page for page in pages if not page.is_reduced] or pages


def _count_page_channels(page: Any) -> int:
    is_colour = page.photometric not in _GREY_PHOTOMETRICS
    alpha = any(sample_type != EXTRASAMPLE.UNSPECIFIED for sample_type in page.extrasamples[:1])
    return count_channels(colour=is_colour, alpha=alpha)


def _get_orientation(page: Any) -> int:
    return int(page.tags.valueof("Orientation", 1))


def _decode_planes(
    name: str, indices: np.ndarray, calibration: tuple[float, ...], file: IO[bytes]
) -> Iterator[np.ndarray]:
    with _open_tiff(file, name) as tiff:
        pages = _list_pages(tiff)
        first_page = pages[0]
        # A calibration applies to the stored numbers, whatever lookup table displays them.
        use_pillow = _needs_pillow(first_page) and not calibration
        image = Image.open(file, formats=["TIFF"]) if use_pillow else None
        for index in indices.tolist():
            # ImageJ describes only the first page of a stack above 4 GB.
            if len(indices) > len(pages):
                page, dtype = first_page, first_page.dtype.newbyteorder(tiff.byteorder)
                file.seek(first_page.dataoffsets[0] + index * first_page.nbytes)
                (plane,) = read_raw_planes(file, (1, *first_page.shape), dtype)
            else:
                page = pages[index]
                _require_intact_segments(page, file)
                if image:
                    image.seek(page.index)
                    yield decode_pixels(image)
                    continue
                plane = page.asarray()
            if calibration:
                plane = np.polynomial.polynomial.polyval(plane.astype(float), calibration)
            else:
                plane = _apply_photometric(plane, page)
            yield _normalise_layout(plane, page)


def _require_intact_segments(page: Any, file: IO[bytes]) -> None:
    """Refuse strips and tiles that tifffile would fill with zeros, or libjpeg with grey."""
    segments = list(zip(page.dataoffsets, page.databytecounts, strict=True))
    # A sparse file omits an empty tile by setting both its offset and its size to zero.
    stored_segments = [segment for segment in segments if any(segment) or not page.is_tiled]
    file_size = page.parent.filehandle.size
    is_complete = all(0 < offset < offset + size <= file_size for offset, size in stored_segments)
    if len(segments) < math.prod(page.chunked) or not is_complete:
        raise EOFError(f"a strip or tile of page {page.index + 1} is missing or incomplete")
    is_jpeg = page.compression == COMPRESSION.JPEG and page.jpegheader is None
    if is_jpeg or page.compression in _CODECS_WITHOUT_ZERO_RUNS:
        for offset, size in stored_segments:
            file.seek(offset)
            if is_jpeg:
                require_intact_jpeg(file.read(size), page.jpegtables)
            elif ZEROED_SECTOR in file.read(size).rstrip(b"\0"):
                raise ValueError(f"part of page {page.index + 1} is overwritten with zeros")


def _apply_photometric(plane: np.ndarray, page: Any) -> np.ndarray:
    """Look up a palette, make the lowest value black, and spread fewer than 8 bits over 8."""
    if page.photometric == PHOTOMETRIC.PALETTE:
        return (page.colormap.T >> 8)[plane.astype(np.uint8)]
    if page.photometric == PHOTOMETRIC.MINISWHITE:
        plane = _invert_grey(plane, page)
    return plane * (255 / (2**page.bitspersample - 1)) if page.bitspersample < 8 else plane


def _invert_grey(plane: np.ndarray, page: Any) -> np.ndarray:
    """Make the lowest value black. A float has no largest value, so it stays as it is stored."""
    if plane.dtype.kind == "f":
        return plane
    inverted = ~plane if plane.dtype.kind in "bi" else 2**page.bitspersample - 1 - plane
    if "S" not in page.axes:
        return inverted
    is_grey: np.ndarray = np.indices(plane.shape, sparse=True)[page.axes.index("S")] == 0
    return np.where(is_grey, inverted, plane)


def _normalise_layout(plane: np.ndarray, page: Any) -> np.ndarray:
    """Apply the orientation, and convert to the channel layout of `io.image.channels`."""
    if "S" in page.axes:
        plane = np.moveaxis(plane, page.axes.index("S"), -1)[..., : _count_page_channels(page)]
    if page.extrasamples[:1] == (EXTRASAMPLE.ASSOCALPHA,):
        plane, opacity = plane.astype(np.float32), plane[..., -1:] / get_opaque_alpha(page.dtype)
        plane[..., :-1] /= np.where(opacity > 0, opacity, 1)
    return apply_orientation(plane, _get_orientation(page))


def _needs_pillow(page: Any) -> bool:
    """Return whether only Pillow decodes the page, as for YCbCr and CMYK.

    tifffile is preferred, because it supports every dtype and reports damage.
    """
    if page.compression not in tifffile.TIFF.DECOMPRESSORS:
        return True
    if page.photometric == PHOTOMETRIC.PALETTE:
        return page.samplesperpixel > 1 or page.bitspersample > 8
    if page.photometric == PHOTOMETRIC.RGB:
        return page.bitspersample % 8 != 0
    return page.photometric not in _GREY_PHOTOMETRICS


def write(path: Path, scan: Scan, slices: Iterable[np.ndarray], description: str) -> list[str]:
    """Stream slices to a TIFF file, as float32 unless they are grey levels or 16-bit colour.

    Args:
        path: The output file. It is BigTIFF if it may exceed 4 GiB.
        scan: The header of the output.
        slices: The slices of all volumes, (rows, columns) or (rows, columns, channels).
        description: Free text for the JSON metadata.

    Returns:
        An empty list of notes.
    """
    dtype: type[np.number] = np.float32
    # Viewers take float colour to range from 0 to 1, so 16-bit colour keeps its type.
    if scan.units == "grey" or (scan.channels > 1 and scan.is_stored_unscaled(np.uint16)):
        encoding = IntegerEncoding(np.uint8 if scan.units == "grey" else np.uint16)
        dtype, slices = encoding.dtype, map(encoding.encode, slices)
    metadata: dict[str, Any] = {"description": description, RECORD_KEY: build_scan_record(scan)}
    if scan.volumes > 1:
        metadata["axes"] = "TZYX" + "S" * (scan.channels > 1)
    pixels_per_cm = (10 / scan.spacing_mm[2], 10 / scan.spacing_mm[1])
    has_resolution = scan.spacing_known and max(pixels_per_cm) < _MAX_RATIONAL
    tifffile.imwrite(
        path,
        iter(slices),
        bigtiff=_needs_bigtiff(scan, np.dtype(dtype)),
        shape=(*scan.stack_shape, *scan.array_shape[1:]),
        dtype=dtype,
        photometric="rgb" if has_colour(scan.channels) else "minisblack",
        planarconfig="contig" if scan.channels > 1 else None,
        extrasamples=["unassalpha"] if has_alpha(scan.channels) else None,
        iccprofile=scan.applicable_icc_profile,
        resolution=pixels_per_cm if has_resolution else None,
        resolutionunit="centimeter" if has_resolution else None,
        metadata=metadata,
        ome=False,
    )
    return []


def _needs_bigtiff(scan: Scan, dtype: np.dtype) -> bool:
    """Decide from the header, because tifffile does not know the size of streamed data."""
    pixel_bytes = math.prod(scan.array_shape) * dtype.itemsize
    return pixel_bytes + scan.shape[0] * _PAGE_TAG_BYTES > _MAX_CLASSIC_BYTES
