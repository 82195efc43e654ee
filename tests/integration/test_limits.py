"""Small files that declare huge sizes, opened in one process under memory and CPU time limits."""

import gzip
import hashlib
import io
import json
import lzma
import struct
import subprocess
import sys
import zipfile
import zlib
from pathlib import Path

import h5py
import nibabel
import numpy as np
import pydicom
import pytest
import scipy.io
import tifffile
import torch
from PIL import Image
from pydicom.data import get_testdata_file
from pydicom.encaps import encapsulate, generate_frames

from ddl_torch import archive
from ddl_torch.errors import InputError
from ddl_torch.io import find_scans
from ddl_torch.io.files import limits
from ddl_torch.methods import build_method, save_checkpoint
from ddl_torch.tasks import SuperResolution

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's resource limits")

# The address space may grow by 512 MB after the imports, and the process gets 45 s of CPU time.
OPEN_FILES_SCRIPT = """
import contextlib, io, json, os, resource, sys
import h5py, nibabel, pydicom, scipy.io, ddl_torch.archive, ddl_torch.inference.infer
from ddl_torch.cli.main import main

used_bytes = int(open("/proc/self/statm").read().split()[0]) * os.sysconf("SC_PAGE_SIZE")
resource.setrlimit(resource.RLIMIT_AS, (used_bytes + 2**29,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (45, 45))
for name in sys.argv[1:]:
    command = {
        "ddla": ["archive", "verify", name], "ckpt": ["infer", name, "absent", "-o", "out.npy"]
    }.get(name.rpartition(".")[2], ["inspect", name])
    message = io.StringIO()
    with contextlib.redirect_stderr(message), contextlib.redirect_stdout(io.StringIO()):
        status = main(command)
    print(json.dumps([name, status, message.getvalue()]), flush=True)
"""


def make_nifti_writer(shape):
    header = nibabel.Nifti2Header()
    header.set_data_shape(shape)
    return lambda path: path.write_bytes(gzip.compress(header.binaryblock + bytes(100)))


def build_npy_header(shape, dtype="<f4"):
    header = {"descr": dtype, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), header)
    return file.getvalue()


def make_zip_writer(name, contents, declared_size):
    def write_file(path):
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as file:
            file.writestr(name, contents)
            file.getinfo(name).file_size = declared_size

    return write_file


def make_hdf5_writer(shape, chunks):
    def write_file(path):
        with h5py.File(path, "w") as file:
            data = file.create_dataset("kspace", shape, "c8", chunks=chunks, compression="gzip")
            data[(0,) * len(shape)] = 1

    return write_file


def write_virtual_hdf5(path):
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("kspace", h5py.VirtualLayout((2**40, 2, 64, 64), "c8"))


def make_matlab_writer(variables, compress=False):
    def write_file(path):
        scipy.io.savemat(path, variables)
        actual_size, declared_size = struct.pack("<ii", 3, 5), struct.pack("<ii", 40_000, 50_000)
        data = path.read_bytes().replace(actual_size, declared_size)
        if compress:
            compressed = zlib.compress(data[128:])
            data = data[:128] + struct.pack("<II", 15, len(compressed)) + compressed
        path.write_bytes(data)

    return write_file


def make_tiff_writer(tile=None, **tags):
    def write_file(path):
        tifffile.imwrite(path, np.zeros((32, 48), np.uint8), compression="zlib", tile=tile)
        with tifffile.TiffFile(path, mode="r+") as file:
            for name, value in tags.items():
                file.pages.first.tags[name].overwrite(value)

    return write_file


def write_bitmap(path):
    Image.new("L", (7, 5)).save(path)
    path.write_bytes(
        path.read_bytes().replace(struct.pack("<ii", 7, 5), struct.pack("<ii", 13_000, 13_000))
    )


def make_dicom_writer(sample="CT_small.dcm", stream=None, **tags):
    def write_file(path):
        dataset = pydicom.dcmread(get_testdata_file(sample, download=False))
        dataset.update(tags)
        if stream:
            (frame,) = generate_frames(dataset.PixelData)
            dataset.PixelData = encapsulate([frame.replace(*stream)])
        dataset.save_as(path)

    return write_file


def pack_codestream_sizes(struct_format):
    """Return a sample codestream's packed size of 64 x 64, and the oversized replacement."""
    return struct.pack(struct_format, 64, 64), struct.pack(struct_format, 60_000, 60_000)


def make_checkpoint_writer(name, **settings):
    def write_file(path):
        save_checkpoint(build_method(name, SuperResolution()), path)
        contents = torch.load(path) | {"weights": {}}
        contents["method"]["settings"] |= settings
        torch.save(contents, path)

    return write_file


def make_archive_writer(build_index):
    def write_file(path):
        header, compressed = (
            b"\x89DDLA\r\n\x1a\1\0\0\0",
            lzma.compress(build_index().encode(), preset=0),
        )
        digest = hashlib.sha256(header + compressed).digest()
        path.write_bytes(
            header + compressed + struct.pack("<Q", len(compressed)) + digest + header[:8]
        )

    return write_file


def build_petabyte_index():
    file = ["a", 0, 0, "", 0, 0, 2**25, 4096, 4096, "<i2", False]
    rows = {"files": [file], "folders": [], "chunks": [], "slabs": [], "models": []}
    return json.dumps({"written_by": "", "quality": ""} | rows)


CELLS = np.full((3, 5), "", object)
OVERSIZED_FILES = {
    "wide.nii.gz": (make_nifti_writer((10**5, 10**5, 1)), "pixels a slice"),
    "long.nii.gz": (make_nifti_writer((1, 1, 10**12)), "files or slices"),
    "hollow.nii.gz": (make_nifti_writer((4096, 4096, 1000)), "10,000 times"),
    "hollow.zip": (
        make_zip_writer("a.npy", build_npy_header((9, 4096, 4096)), 2**30),
        "10,000 times",
    ),
    "header.zip": (
        make_zip_writer("a.npy", build_npy_header((10**5, 10**5)), 128),
        "pixels a slice",
    ),
    "hollow.npz": (
        make_zip_writer("kspace.npy", build_npy_header((8, 4096, 4096), "<c8"), 2**31),
        "10,000 times",
    ),
    "header.npz": (
        make_zip_writer("kspace.npy", build_npy_header((8, 4096, 4096), "<c8"), 128),
        "holds less",
    ),
    "hollow.h5": (make_hdf5_writer((10**6, 2, 64, 64), (1, 1, 64, 64)), "but holds"),
    "wide.h5": (make_hdf5_writer((8, 10**5, 10**5), (1, 64, 64)), "too large"),
    "virtual.h5": (write_virtual_hdf5, "files or slices"),
    "numbers.mat": (make_matlab_writer({"a": np.zeros((3, 5))}), "held at once"),
    "cells.mat": (make_matlab_writer({"a": CELLS}), "held at once"),
    "field.mat": (
        make_matlab_writer({"s": {"first": np.ones(7), "a": np.zeros((3, 5))}}),
        "held at once",
    ),
    "inner_cells.mat": (
        make_matlab_writer({"s": {"t": {"a": CELLS}}}, compress=True),
        "held at once",
    ),
    "wide.tif": (make_tiff_writer(ImageWidth=10**5, ImageLength=10**5), "pixels a slice"),
    "tiles.tif": (make_tiff_writer((16, 16), TileWidth=2**16, TileLength=2**16), "pixels a slice"),
    "wide.bmp": (write_bitmap, "pixels a slice"),
    "wide.dcm": (make_dicom_writer(Rows=65535, Columns=65535), "pixels a slice"),
    "frames.dcm": (make_dicom_writer(NumberOfFrames=2**31 - 1), "frames, pages"),
    "hollow.dcm": (make_dicom_writer(NumberOfFrames=200_000), "10,000 times"),
    "jpeg2000.dcm": (
        make_dicom_writer("MR_small_jp2klossless.dcm", pack_codestream_sizes(">II")),
        "60000 x 60000",
    ),
    "jpegls.dcm": (
        make_dicom_writer("MR_small_jpeg_ls_lossless.dcm", pack_codestream_sizes(">HH")),
        "60000 x 60000",
    ),
    "hollow.ckpt": (make_zip_writer("archive/data.pkl", b"", 2**32), "10,000 times"),
    "wide.ckpt": (make_checkpoint_writer("vdsr", width=20_000), "larger than its weights"),
    "deep.ckpt": (make_checkpoint_writer("vdsr", width=1, depth=10**6), "larger than its weights"),
    "atoms.ckpt": (
        make_checkpoint_writer(
            "dual_dictionary", atoms=10**7, training_patches=10**7, coupling="stacked"
        ),
        "larger than its weights",
    ),
    "rows.ddla": (make_archive_writer(lambda: "[" + "[]," * 10**7 + "[]]"), "files or slices"),
    "huge.ddla": (make_archive_writer(build_petabyte_index), "bytes, above the limit"),
}


@pytest.fixture(scope="module")
def command_results(tmp_path_factory):
    directory = tmp_path_factory.mktemp("claims")
    for name, (write_file, _) in OVERSIZED_FILES.items():
        write_file(directory / name)
    command = [sys.executable, "-c", OPEN_FILES_SCRIPT, *OVERSIZED_FILES]
    run = subprocess.run(command, cwd=directory, capture_output=True, text=True, timeout=300)
    assert run.returncode == 0, run.stdout[-300:] + run.stderr
    return {name: rest for name, *rest in map(json.loads, run.stdout.splitlines())}


@pytest.mark.parametrize("name", OVERSIZED_FILES)
def test_rejects_declared_size_above_limit(command_results, name):
    status, message = command_results[name]
    assert (status, message.count("\n")) == (2, 1), message
    assert name in message
    assert OVERSIZED_FILES[name][1] in message


def test_rejects_too_many_files_in_directory_zip_and_archive(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "FILE_COUNT", limits.FILE_COUNT._replace(maximum=20))
    (directory := tmp_path / "scans").mkdir()
    with zipfile.ZipFile(tmp_path / "scans.zip", "w") as file:
        for number in range(21):
            (directory / str(number)).touch()
            file.writestr(str(number), "")
    for path in (directory, tmp_path / "scans.zip"):
        with pytest.raises(InputError, match="above the limit of 20"):
            find_scans(path)
    with pytest.raises(InputError, match="above the limit of 20"):
        archive.pack(directory, tmp_path / "a.ddla")


def test_accepts_large_zero_volume(tmp_path):
    header = nibabel.Nifti1Header()
    header.set_data_shape((512, 512, 400))
    zeros = gzip.compress(bytes(4 * 512 * 512 * 4))  # a thousandth of their size
    (tmp_path / "a.nii.gz").write_bytes(gzip.compress(header.binaryblock + bytes(4)) + zeros * 100)
    assert find_scans(tmp_path).scans[0].shape == (400, 512, 512)


def test_manual_states_every_limit():
    page = (Path(__file__).parents[2] / "docs" / "files.md").read_text(encoding="utf-8")
    numbers = [limit.maximum for limit in vars(limits).values() if isinstance(limit, limits.Limit)]
    for number in (*numbers, limits.EXPANSION_EXEMPT_BYTES):
        power = str(number.bit_length() - 1).translate(str.maketrans("0123456789", "⁰¹²³⁴⁵⁶⁷⁸⁹"))
        assert f"2{power}" in page
    assert f"{limits.MAX_EXPANSION_RATIO:,} times" in page
