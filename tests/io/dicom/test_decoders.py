"""Compressed DICOM: valid frames decode exactly, and corrupt ones give an error."""

import io
import subprocess
import sys

import imagecodecs
import numpy as np
import pydicom
import pytest
from PIL import Image
from pydicom import uid
from pydicom.encaps import encapsulate

from ddl_torch.errors import InputError
from ddl_torch.io import read_scan

PIXELS_8_BIT = np.random.default_rng(0).integers(1, 256, (131, 150), np.uint8)
PIXELS_12_BIT = PIXELS_8_BIT.astype(np.uint16) * 13


def encode_with_pillow(pixels, **options):
    Image.fromarray(pixels).save(stream := io.BytesIO(), "JPEG", quality=95, **options)
    return stream.getvalue()


# The transfer syntax, the pixels, and the encoder unless pydicom has one.
ENCODINGS = {
    "baseline": (uid.JPEGBaseline8Bit, PIXELS_8_BIT, encode_with_pillow),
    "restarts": (
        uid.JPEGBaseline8Bit,
        PIXELS_8_BIT,
        lambda pixels: encode_with_pillow(pixels, restart_marker_blocks=7),
    ),
    "extended": (uid.JPEGExtended12Bit, PIXELS_12_BIT, imagecodecs.jpeg8_encode),
    "lossless": (
        uid.JPEGLosslessSV1,
        PIXELS_12_BIT,
        lambda pixels: imagecodecs.jpeg8_encode(pixels, lossless=True),
    ),
    "jpeg_ls": (uid.JPEGLSLossless, PIXELS_12_BIT, None),
    "jpeg_2000": (uid.JPEG2000Lossless, PIXELS_12_BIT, None),
    "htj2k": (uid.HTJ2KLossless, PIXELS_12_BIT, imagecodecs.htj2k_encode),
    "rle": (uid.RLELossless, PIXELS_12_BIT, None),
    "deflate": (uid.DeflatedExplicitVRLittleEndian, PIXELS_12_BIT, None),
}
READ_FILES_SCRIPT = """
import sys
from ddl_torch.errors import InputError
from ddl_torch.io import read_scan
for path in sys.argv[1:]:
    try:
        print(len(list(read_scan(path).slices())))
    except InputError as error:
        print(error)
"""


@pytest.fixture
def save_encoded(save_dicom):
    def save(path, syntax, pixels, encode, **tags):
        dataset = save_dicom(path, pixels, syntax=None if encode else syntax, Modality="MR", **tags)
        if encode:
            dataset.file_meta.TransferSyntaxUID = syntax
            dataset.add_new("PixelData", "OB", encapsulate([bytes(encode(pixels))]))
            dataset.save_as(path, enforce_file_format=True)
        return path

    return save


@pytest.mark.parametrize("name", ENCODINGS)
def test_decodes_valid_frame(tmp_path, save_encoded, name):
    syntax, pixels, _ = ENCODINGS[name]
    (actual,) = read_scan(save_encoded(tmp_path / "a.dcm", *ENCODINGS[name])).slices()
    is_lossy = syntax in (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit)
    np.testing.assert_allclose(actual, pixels, atol=20 if is_lossy else 0)


@pytest.mark.parametrize("subsampling", ["4:4:4", "4:2:2", "4:2:0"])
def test_decodes_subsampled_jpeg_like_pillow(tmp_path, save_encoded, subsampling):
    colour = np.dstack([PIXELS_8_BIT, PIXELS_8_BIT // 2, PIXELS_8_BIT // 3])[:37, :43] // 2 + 64
    codestream = encode_with_pillow(colour, subsampling=subsampling, restart_marker_rows=1)
    path = save_encoded(
        tmp_path / "a.dcm",
        uid.JPEGBaseline8Bit,
        colour,
        lambda _: codestream,
        photometric="YBR_FULL",
    )
    expected = Image.open(io.BytesIO(codestream)).convert("L")
    np.testing.assert_allclose(next(read_scan(path).slices()), expected, atol=1.5)


@pytest.mark.parametrize("options", ["+e1", "+el +sv 6", "+e1 +fs 1"])
def test_decodes_signed_frames_from_dcmtk(tmp_path, save_dicom, find_dcmtk_tool, options):
    values = np.stack([PIXELS_12_BIT, PIXELS_12_BIT[::-1]]).astype(np.int16) - 1400
    save_dicom(tmp_path / "plain.dcm", values, bits=12, SliceThickness=1)
    paths = tmp_path / "plain.dcm", tmp_path / "a.dcm"
    subprocess.run([find_dcmtk_tool("dcmcjpeg"), *options.split(), *paths], check=True)
    np.testing.assert_array_equal(list(read_scan(paths[1]).slices()), values)


@pytest.mark.parametrize("pattern_size", [4, 8, 16])
def test_accepts_zero_runs_of_periodic_pattern(tmp_path, save_encoded, pattern_size):
    y, x = np.mgrid[:512, :512] // pattern_size
    pixels = ((x + y) % 2 * 1025).astype(np.int16)
    path = save_encoded(tmp_path / "a.dcm", uid.JPEG2000Lossless, pixels, None)
    np.testing.assert_array_equal(next(read_scan(path).slices()), pixels)


# FF D9 is ordinary data in RLE and deflate.
@pytest.mark.parametrize(
    ("name", "corruption"),
    [
        (name, corruption)
        for name in ENCODINGS
        for corruption in ("end marker", "zeros", "truncated", "truncated frame")
        if (name, corruption)
        not in {("rle", "end marker"), ("deflate", "end marker"), ("deflate", "truncated frame")}
    ],
)
def test_rejects_corrupt_frame(tmp_path, save_encoded, name, corruption):
    path = save_encoded(tmp_path / "a.dcm", *ENCODINGS[name])
    data = path.read_bytes()
    middle = len(data) // 2
    if corruption == "truncated frame":  # inside a well-formed file
        dataset = pydicom.dcmread(path)
        (frame,) = pydicom.encaps.generate_frames(dataset.PixelData, number_of_frames=1)
        dataset.PixelData = encapsulate([frame[: len(frame) // 2] + b"\xff\xd9"])
        dataset.save_as(path)
    elif corruption == "truncated":
        path.write_bytes(data[:middle])
    else:
        content = b"\xff\xd9" if corruption == "end marker" else bytes(4096)
        path.write_bytes(data[:middle] + content + data[middle + len(content) :])
    with pytest.raises(InputError, match=r"\A.*a\.dcm cannot be read.*\Z"):
        list(read_scan(path).slices())


def test_lossless_jpeg_does_not_import_numba(tmp_path, save_encoded):
    path = save_encoded(tmp_path / "a.dcm", *ENCODINGS["lossless"])
    code = READ_FILES_SCRIPT + "print('numba' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code, path]).split() == [b"1", b"False"]


def test_corrupt_codestream_header_does_not_crash_process(tmp_path, save_encoded):
    paths = []
    for name in ("extended", "lossless", "jpeg_ls", "jpeg_2000", "htj2k", "rle"):
        syntax, pixels, encode = ENCODINGS[name]
        data = save_encoded(tmp_path / name, syntax, pixels[:33, :35], encode).read_bytes()
        start = data.rindex(b"\xfe\xff\x00\xe0") + 8  # of the only fragment
        for offset in range(24):
            for value in (b"\0", b"\xff"):
                paths.append(f"{name}_{offset}_{value[0]}.dcm")
                corrupt = data[: start + offset] + value + data[start + offset + 1 :]
                (tmp_path / paths[-1]).write_bytes(corrupt)
    command = [sys.executable, "-c", READ_FILES_SCRIPT, *paths]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert (result.returncode, result.stderr) == (0, "")
    lines = dict(zip(paths, result.stdout.splitlines(), strict=True))
    assert all(line == "1" or line.startswith(f"{path} cannot") for path, line in lines.items())
    assert "cannot" in lines["jpeg_ls_0_0.dcm"]
