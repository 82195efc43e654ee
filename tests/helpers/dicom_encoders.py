"""A pytest plugin that lets `Dataset.compress` write JPEG-LS and JPEG 2000 with imagecodecs."""

import imagecodecs
import numpy as np
from pydicom import uid
from pydicom.pixels import get_encoder

SYNTAXES = uid.JPEGLSLossless, uid.JPEGLSNearLossless, uid.JPEG2000Lossless


def is_available(syntax):
    return syntax in SYNTAXES


def encode_frame(data, runner):
    dtype = np.dtype(f"{'ui'[runner.pixel_representation]}{1 if runner.bits_stored <= 8 else 2}")
    pixels = np.frombuffer(data, dtype).reshape(runner.rows, runner.columns)
    if runner.transfer_syntax == uid.JPEG2000Lossless:
        return imagecodecs.jpeg2k_encode(
            pixels, codecformat="J2K", bitspersample=runner.bits_stored
        )
    words, bound = pixels.view(f"u{dtype.itemsize}"), runner.get_option("jls_error", 0)
    return bytes(imagecodecs.jpegls_encode(words, bound, out=4 * words.nbytes + 4096))


def pytest_configure():
    for syntax in SYNTAXES:
        get_encoder(syntax).add_plugin("imagecodecs", (__name__, "encode_frame"))
