"""MATLAB, HDF5 and NumPy containers: their values, and what damage to them does."""

import struct
import subprocess
import sys
import zlib
from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.io

from ddl_torch.errors import InputError
from ddl_torch.io.arrays.containers import open_arrays

KSPACE = np.random.default_rng(0).standard_normal((5, 7, 3, 2)).view(complex)[..., 0]
SCIPY_SAMPLES = Path(scipy.io.__file__).parent / "matlab/tests/data"

# A separate process, as the faults under test would end or hang this one.
READER_SCRIPT = """
import sys
from pathlib import Path
from ddl_torch.errors import InputError
from ddl_torch.io.arrays.containers import open_arrays
for name in sys.argv[1:]:
    try:
        [array.read() for array in open_arrays(Path(name)).values()]
        print("read")
    except InputError as error:
        print(error)
"""


def read_arrays(path):
    return {name: array.read() for name, array in open_arrays(path).items()}


def read_in_subprocess(*paths):
    command = [sys.executable, "-c", READER_SCRIPT, *map(str, paths)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    return result.stdout.splitlines()


def overwrite_bytes(path, offset, replacement):
    data = bytearray(path.read_bytes())
    data[offset : offset + len(replacement)] = replacement
    path.write_bytes(data)


@pytest.mark.parametrize("compressed", [False, True])
def test_matlab_variables_keep_values_shapes_and_types(tmp_path, compressed):
    plain = {
        "double": KSPACE,
        "single": KSPACE.astype("c8"),
        "counts": np.arange(6, dtype="u2").reshape(2, 3),
        "large": np.arange(400_000.0).reshape(800, 500),
        "empty": np.zeros((0, 3)),
    }
    nested = {"cells": np.array([1, "a"], object), "unit": "µm", "inner": {"rows": np.int8(3)}}
    scipy.io.savemat(tmp_path / "a.mat", {"scan": nested} | plain, do_compression=compressed)
    arrays = read_arrays(tmp_path / "a.mat")
    expected = plain | {"scan/unit": np.array(["µm"]), "scan/inner/rows": np.int8([[3]])}
    assert arrays.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_array_equal(arrays[name], values, strict=True)


@pytest.mark.parametrize("version", ["4.2c_SOL2", "6.1_SOL2", "6.5.1_GLNX86", "7.4_GLNX86"])
@pytest.mark.parametrize("name", ["testcomplex", "testmatrix", "teststringarray", "testminus"])
def test_files_written_by_matlab_match_scipy(name, version):
    path = SCIPY_SAMPLES / f"{name}_{version}.mat"
    if not path.is_file():
        pytest.skip("SciPy is installed without its test data")
    np.testing.assert_array_equal(read_arrays(path)[name], scipy.io.loadmat(path)[name])


def test_invalid_matlab_element_type_gives_one_line_error(tmp_path):
    plain, compressed = tmp_path / "plain.mat", tmp_path / "compressed.mat"
    scipy.io.savemat(plain, {"kspace": KSPACE})
    overwrite_bytes(plain, 192, b"\0")
    header, element = plain.read_bytes()[:128], zlib.compress(plain.read_bytes()[128:])
    compressed.write_bytes(header + struct.pack("<II", 15, len(element)) + element)
    for path, line in zip((plain, compressed), read_in_subprocess(plain, compressed), strict=True):
        assert line.startswith(f"{path} cannot be read (an element has the invalid type 0")


@pytest.mark.parametrize("name", ["plain.mat", "compressed.mat", "compressed.npz"])
def test_corruption_is_rejected_or_leaves_values_intact(tmp_path, name):
    path = tmp_path / name
    if path.suffix == ".npz":
        np.savez_compressed(path, kspace=KSPACE)
    else:
        scipy.io.savemat(path, {"kspace": KSPACE}, do_compression=name != "plain.mat")
    data = path.read_bytes()
    # An uncompressed file has no checksum, so only its structure can be validated.
    offsets = range(128, 200) if name == "plain.mat" else range(128, len(data), 23)
    variants = [data[:offset] + b"\0" + data[offset + 1 :] for offset in offsets]
    variants += [data[:length] for length in range(129, len(data) - 8, 101)]
    rejected_count = 0
    for variant in variants:
        path.write_bytes(variant)
        try:
            arrays = read_arrays(path)
        except InputError:
            rejected_count += 1
        else:
            for values in arrays.values():
                np.testing.assert_array_equal(values, KSPACE)
    assert rejected_count > 20


def test_rejects_zeroed_hdf5_heap(tmp_path):
    paths = [tmp_path / "attribute.h5", tmp_path / "string.h5"]
    with h5py.File(paths[0], "w") as file:
        file.create_dataset("theta", data=[1.0]).attrs["units"] = "degrees"
    with h5py.File(paths[1], "w") as file:
        file["xml"] = "<header/>"
    for path in paths:
        overwrite_bytes(path, path.read_bytes().index(b"GCOL") + 16, bytes(64))
    for path, line in zip(paths, read_in_subprocess(*paths), strict=True):
        assert line.startswith(f"{path} cannot be read (its HDF5 heap is damaged")


@pytest.mark.parametrize("key_offset", [4, 8, 32], ids=["filter mask", "first axis", "last axis"])
def test_rejects_corrupt_chunk_index(tmp_path, key_offset):
    path = tmp_path / "a.h5"
    with h5py.File(path, "w", libver="earliest") as file:
        file.create_dataset("kspace", data=KSPACE, chunks=(1, 7, 3), compression="gzip")
    # A version 1 B-tree node has 24 bytes of header, and then 40 of key and 8 of address a chunk.
    second_key = path.read_bytes().index(b"TREE\x01") + 24 + 48
    overwrite_bytes(path, second_key + key_offset, b"\xff")
    with pytest.raises(InputError, match=r"a\.h5 cannot be read"):
        read_arrays(path)


def test_linked_hdf5_files_are_listed_and_must_exist(tmp_path):
    path, source = tmp_path / "main.h5", tmp_path / "detector.h5"
    with h5py.File(source, "w") as file:
        file.create_dataset("entry/data", data=KSPACE.real).attrs["units"] = "counts"
    layout = h5py.VirtualLayout(KSPACE.shape, float)
    layout[:] = h5py.VirtualSource(source.name, "entry/data", KSPACE.shape)
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("virtual", layout)
        file["linked"] = h5py.ExternalLink(source.name, "entry/data")
        file["alias"], file["dangling"] = h5py.SoftLink("/virtual"), h5py.SoftLink("/absent")
    arrays = open_arrays(path)
    assert (arrays.keys(), arrays["linked"].unit) == ({"virtual", "linked", "alias"}, "counts")
    for array in arrays.values():
        assert array.files == (path, source)
        np.testing.assert_array_equal(array.read(), KSPACE.real)
    source.unlink()
    with pytest.raises(InputError, match=r"detector\.h5, which is missing"):
        read_arrays(path)


@pytest.mark.parametrize("libver", ["earliest", "latest"])
@pytest.mark.parametrize("maxshape", [(None, 7, 3), (5, None, 3), (5, 7, None), (None, None, 3)])
def test_hdf5_dataset_with_unlimited_axes_is_read(tmp_path, libver, maxshape):
    with h5py.File(tmp_path / "a.h5", "w", libver=libver) as file:
        file.create_dataset("kspace", data=KSPACE, chunks=(1, 4, 1), maxshape=maxshape)
    np.testing.assert_array_equal(read_arrays(tmp_path / "a.h5")["kspace"], KSPACE)
