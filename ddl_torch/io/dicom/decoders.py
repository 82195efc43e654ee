"""A pydicom decoding plugin that uses imagecodecs and rejects corrupt frames."""

import struct
from functools import cache
from itertools import pairwise

import imagecodecs
import numpy as np
from pydicom import Dataset, uid
from pydicom.pixels.decoders.base import Decoder, DecodeRunner

from ddl_torch.io.dicom.codestreams import Shape, validate_jpeg_2000, validate_jpeg_shape
from ddl_torch.io.dicom.jpeg_scans import validate_jpeg_scans

_PLUGIN_NAME = "imagecodecs"


def decompress_frame(dataset: Dataset, index: int) -> np.ndarray:
    """Decode one frame of encapsulated pixel data.

    Args:
        dataset: A file with its PixelData.
        index: The frame, from 0.

    Returns:
        Stored values, (rows, columns) or (rows, columns, samples). YBR is converted to RGB.
    """
    decoder = _create_decoder(dataset.file_meta.TransferSyntaxUID)
    try:
        return decoder.as_array(dataset, index=index)[0]
    except RuntimeError as error:  # pydicom prefixes the cause with a summary of its plugins
        raise ValueError(str(error).split(f"{_PLUGIN_NAME}: ", 1)[-1]) from error


@cache
def _create_decoder(syntax: uid.UID) -> Decoder:
    # A private instance, so that other installed plugins never run and pydicom's stay unchanged.
    decoder = Decoder(syntax)
    decoder.add_plugin(_PLUGIN_NAME, (__name__, "_decode_codestream"))
    return decoder


def is_available(syntax: str) -> bool:
    """Report whether a transfer syntax is supported, as pydicom's plugin interface requires.

    Args:
        syntax: A transfer syntax UID.

    Returns:
        True if this plugin can decode it.
    """
    return syntax in _CODECS


def _decode_codestream(codestream: bytes, runner: DecodeRunner) -> bytes:
    shape = runner.rows, runner.columns, runner.samples_per_pixel
    samples = _CODECS[runner.transfer_syntax](codestream, shape, runner)
    runner.set_option("planar_configuration", 0)
    # pydicom corrects the sign afterwards, from the precision of the codestream.
    stored = samples.astype(runner.pixel_dtype, copy=False)
    if samples.itemsize > stored.itemsize and not np.array_equal(stored, samples):
        raise ValueError(f"a compressed frame exceeds BitsAllocated={runner.bits_allocated}")
    return stored.tobytes()


def _decode_jpeg(codestream: bytes, shape: Shape, runner: DecodeRunner) -> np.ndarray:
    validate_jpeg_shape(codestream, shape)
    # Equal colour spaces disable the conversion, which pydicom does by the DICOM header.
    colour_space = "RGB" if shape[2] == 3 else None
    samples = imagecodecs.jpeg8_decode(
        codestream, colorspace=colour_space, outcolorspace=colour_space
    )
    validate_jpeg_scans(codestream, samples)
    return samples


def _decode_jpeg_ls(codestream: bytes, shape: Shape, runner: DecodeRunner) -> np.ndarray:
    validate_jpeg_shape(codestream, shape)
    return imagecodecs.jpegls_decode(codestream)


def _decode_jpeg_2000(codestream: bytes, shape: Shape, runner: DecodeRunner) -> np.ndarray:
    validate_jpeg_2000(codestream, shape)
    # OpenJPEG decodes HTJ2K too, and unlike OpenJPH it rejects a truncated codestream.
    return imagecodecs.jpeg2k_decode(codestream, planar=False, keepcolorspace=True)


def _decode_rle(codestream: bytes, shape: Shape, runner: DecodeRunner) -> np.ndarray:
    rows, columns, sample_count = shape
    sample_bytes, pixel_count = runner.bits_allocated // 8, rows * columns
    segment_count, *offsets = struct.unpack_from("<16I", codestream)
    if not 0 < segment_count == sample_count * sample_bytes <= len(offsets):
        raise ValueError(
            f"an RLE frame has {segment_count} segments, expected {sample_count * sample_bytes}"
        )
    interleaved = np.empty((pixel_count, segment_count), np.uint8)
    for index, (start, end) in enumerate(pairwise([*offsets[:segment_count], len(codestream)])):
        segment = imagecodecs.packbits_decode(codestream[start:end])
        if len(segment) - pixel_count not in (0, 1):  # some encoders pad to an even length
            raise ValueError(f"an RLE segment has {len(segment)} bytes, expected {pixel_count}")
        interleaved[:, index] = np.frombuffer(segment, np.uint8, pixel_count)
    return interleaved.view(f">u{sample_bytes}")


_CODECS = {
    **dict.fromkeys(uid.JPEGTransferSyntaxes, _decode_jpeg),
    **dict.fromkeys(uid.JPEGLSTransferSyntaxes, _decode_jpeg_ls),
    **dict.fromkeys(uid.JPEG2000TransferSyntaxes, _decode_jpeg_2000),
    uid.RLELossless: _decode_rle,
}
