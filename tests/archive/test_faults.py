"""Corrupt and malformed archives, termination signals, and full disks."""

import hashlib
import json
import lzma
import signal
import struct
import subprocess
import sys

import numpy as np
import pytest

from ddl_torch.archive import pack, packing, unpack, verify
from ddl_torch.archive.codecs import fields, slab
from ddl_torch.archive.errors import CorruptArchiveError
from ddl_torch.errors import InputError


@pytest.fixture
def archive_path(source_directory, tmp_path):
    pack(source_directory, tmp_path / "a.ddla")
    return tmp_path / "a.ddla"


def rewrite_index(data, modify_index, version=1):
    """Modify the index and recompute its checksum, following docs/archive-format.md."""
    length, _, magic = struct.unpack("<Q32s8s", data[-48:])
    index = json.loads(lzma.decompress(data[-48 - length : -48]))
    modify_index(index)
    compressed_index, header = lzma.compress(json.dumps(index).encode(), preset=0), data[:8]
    header += struct.pack("<I", version)
    trailer = struct.pack(
        "<Q32s8s", len(compressed_index), hashlib.sha256(header + compressed_index).digest(), magic
    )
    return header + data[12 : -48 - length] + compressed_index + trailer


def run_in_subprocess(code, *arguments):
    command = [sys.executable, "-c", f"import sys\nfrom ddl_torch import archive\n{code}"]
    return subprocess.run([*command, *arguments], capture_output=True, text=True, check=False)


def test_detects_bit_flips_and_writes_nothing(archive_path, tmp_path):
    data, rng = archive_path.read_bytes(), np.random.default_rng(0)
    for offset in [*range(12), *range(-48, 0), *rng.integers(len(data), size=60)]:
        corrupt_data = bytearray(data)
        corrupt_data[offset] ^= 1 << rng.integers(8)
        archive_path.write_bytes(corrupt_data)
        with pytest.raises(InputError, match="is damaged"):
            verify(archive_path)
        with pytest.raises(InputError, match="is damaged"):
            unpack(archive_path, tmp_path / "out")
    assert len(list(tmp_path.iterdir())) == 2


def test_rejects_truncated_or_extended_archive(archive_path):
    data = archive_path.read_bytes()
    truncations = [data[:n] for n in (8, 12, 47, 60, len(data) // 2, -49, -48, -1)]
    for corrupt_data in [*truncations, data + b"\0", data + data, data[:99] + data[100:]]:
        archive_path.write_bytes(corrupt_data)
        with pytest.raises(InputError, match="is damaged"):
            verify(archive_path)


@pytest.mark.parametrize("data", [b"", b"PK\x03\x04" + bytes(100)])
def test_reports_foreign_file_as_non_archive(data, tmp_path):
    (tmp_path / "a").write_bytes(data)
    with pytest.raises(InputError, match="not a ddl archive"):
        verify(tmp_path / "a")


def test_skip_damaged_extracts_intact_files(archive_path, source_directory, hash_tree, tmp_path):
    data = bytearray(archive_path.read_bytes())
    data[100] ^= 1  # in the first patient's slices
    archive_path.write_bytes(data)
    result = unpack(archive_path, tmp_path / "out", skip_damaged=True)
    expected = {
        name: sha for name, sha in hash_tree(source_directory).items() if "patient 1/" not in name
    }
    assert hash_tree(tmp_path / "out") == expected
    assert len(result.damaged) == 10


def test_rejects_newer_format_version(archive_path):
    archive_path.write_bytes(rewrite_index(archive_path.read_bytes(), dict.clear, version=2))
    with pytest.raises(InputError, match="format 2 needs a newer"):
        verify(archive_path)


@pytest.mark.parametrize(
    "name", ["../x", "{}/x", "empty/../../x", "", ".", "empty", "notes.txt", "a/b", "a\0b"]
)
def test_rejects_unsafe_or_duplicate_name(name, archive_path, hash_tree, tmp_path):
    def rename_first_file(index):
        index["files"][0][0] = name.format(tmp_path)

    archive_path.write_bytes(rewrite_index(archive_path.read_bytes(), rename_first_file))
    before = hash_tree(tmp_path)
    with pytest.raises(InputError, match="unsafe name"):
        unpack(archive_path, tmp_path / "out")
    assert hash_tree(tmp_path) == before


def test_fuzzed_index_is_rejected_or_decodes_correctly(
    archive_path, source_directory, hash_tree, tmp_path
):
    data, rng = archive_path.read_bytes(), np.random.default_rng(0)
    edge_values = [None, True, -1, 0, 1, 2**31, 2**62, 2**70, 0.5, "", "<i2", "<f8", [], {}, [[]]]
    expected_digests = set(hash_tree(source_directory).values())

    def mutate_index(index):
        container, key = index, rng.choice(["folders", "files", "chunks", "slabs", "models"])
        while isinstance(container[key], list) and container[key] and rng.random() < 0.95:
            container, key = container[key], rng.integers(len(container[key]))
        container[key] = edge_values[rng.integers(len(edge_values))]

    rejected_count = 0
    for iteration in range(300):
        archive_path.write_bytes(rewrite_index(data, mutate_index))
        try:
            unpack(archive_path, tmp_path / str(iteration))
        except InputError:
            rejected_count += 1
        else:
            assert set(hash_tree(tmp_path / str(iteration)).values()) <= expected_digests
    assert 200 < rejected_count < 300


@pytest.mark.parametrize("error_bound", [{}, {"budgets": np.full(9, 40.0**2 * 48 * 56)}])
def test_fuzzed_fields_raise_only_corrupt_archive_error(error_bound, create_phantom, monkeypatch):
    """The kernels check no bounds, so a missing guard would crash."""
    values, rng = create_phantom((9, 48, 56)), np.random.default_rng(0)
    values[:, :9, :9] = -3024
    data, rejected_count = slab.encode_slab(values, slab.ErrorBound(**error_bound)), 0
    edge_values = [-(2**31), -1, 0, 1, 77, 2**16, 2**31 - 1]

    def inject_faults(read, probability, convert):
        def read_with_faults(*arguments):
            field_values = np.array(read(*arguments), np.int32)
            if field_values.size and rng.random() < probability:
                field_values.flat[rng.integers(field_values.size)] = rng.choice(edge_values)
            return convert(field_values)

        return read_with_faults

    monkeypatch.setattr(
        fields.FieldReader,
        "read_integers",
        inject_faults(fields.FieldReader.read_integers, 0.05, np.asarray),
    )
    monkeypatch.setattr(
        fields.FieldReader,
        "read_scalars",
        inject_faults(fields.FieldReader.read_scalars, 0.1, np.ndarray.tolist),
    )
    for _ in range(500):
        try:
            assert slab.decode_slab(data, values.shape).shape == values.shape
        except CorruptArchiveError:
            rejected_count += 1
    assert 150 < rejected_count < 500


def test_rejects_oversized_field_before_decoding(monkeypatch):
    data = fields.encode_integers(np.zeros(10**6))
    assert not fields.FieldReader(data).read_integers(10**6).any()
    monkeypatch.delattr(fields, "imagecodecs")
    with pytest.raises(CorruptArchiveError):
        fields.FieldReader(data).read_integers(10)


def test_killed_pack_leaves_only_unfinished_archive(source_directory, hash_tree, tmp_path):
    before = hash_tree(source_directory)
    code = (
        "import os, signal\n"
        "archive.packing._verify_archive = lambda *_: os.kill(os.getpid(), signal.SIGKILL)\n"
        "archive.pack(*sys.argv[1:])"
    )
    assert (
        run_in_subprocess(code, source_directory, tmp_path / "a.ddla").returncode == -signal.SIGKILL
    )
    (partial_directory,) = set(tmp_path.iterdir()) - {source_directory}
    assert partial_directory.name.startswith(".partial-")
    assert partial_directory.stat().st_mode & 0o077 == 0
    with pytest.raises(InputError, match="never finished"):
        verify(next(partial_directory.rglob("*.ddla")))
    assert hash_tree(source_directory) == before
    pack(source_directory, tmp_path / "a.ddla")
    assert set(tmp_path.iterdir()) == {source_directory, tmp_path / "a.ddla"}


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
@pytest.mark.parametrize("output", ["new/out", "."])
def test_terminated_unpack_leaves_no_files(
    archive_path, source_directory, hash_tree, tmp_path, signal_number, output
):
    directory = tmp_path / "destination"
    directory.mkdir()
    code = (
        "import os, signal\n"
        "from ddl_torch.cli.main import main\n"
        "signal.signal(signal.SIGHUP, signal.SIG_DFL)\n"
        f"os.utime = lambda *_, **__: signal.raise_signal({signal_number})\n"
        "main(['archive', 'unpack', sys.argv[1], '-o', sys.argv[2]])"
    )
    status = run_in_subprocess(code, archive_path, directory / output).returncode
    if signal_number == signal.SIGKILL:
        assert status == -signal.SIGKILL
        assert list(directory.rglob("notes.txt"))
    else:
        assert (status, list(directory.iterdir())) == (128 + signal_number, [])
    unpack(archive_path, directory / output)
    assert hash_tree(directory / output) == hash_tree(source_directory)
    assert not list(directory.rglob(".partial-*"))


def test_rejects_existing_output_given_by_unresolved_path(
    archive_path, source_directory, hash_tree, tmp_path
):
    before = hash_tree(tmp_path)
    with pytest.raises(InputError, match="exists"):
        pack(source_directory, tmp_path / "new" / ".." / archive_path.name)
    with pytest.raises(InputError, match="exists"):
        unpack(archive_path, tmp_path / "new" / ".." / source_directory.name)
    assert hash_tree(tmp_path) == before


def test_full_disk_raises_input_error_and_leaves_no_files(
    archive_path, source_directory, hash_tree, tmp_path
):
    before = hash_tree(tmp_path)
    code = (
        "import resource\n"
        "from ddl_torch.errors import InputError\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))\n"
        "for action, source in zip((archive.pack, archive.unpack), sys.argv[1:]):\n"
        "    try: action(source, sys.argv[3])\n"
        "    except InputError as error: print(error)"
    )
    result = run_in_subprocess(code, source_directory, archive_path, tmp_path / "new" / "out")
    assert result.stdout.count("cannot be written") == 2, result.stderr
    assert hash_tree(tmp_path) == before


@pytest.mark.parametrize("quality", [{}, {"max_error": 2}, {"psnr": 60}])
def test_verification_detects_faulty_encoder(quality, source_directory, monkeypatch, tmp_path):
    original_encode = slab.encode_slab
    monkeypatch.setattr(
        slab, "encode_slab", lambda values, error_bound: original_encode(values + 3, error_bound)
    )
    with pytest.raises(InputError, match="failed its check"):
        pack(source_directory, tmp_path / "a.ddla", **quality)
    assert list(tmp_path.iterdir()) == [source_directory]


def test_rejects_source_modified_during_packing(source_directory, monkeypatch, tmp_path):
    original_write = packing.write_archive

    def write_and_modify_source(*arguments):
        original_write(*arguments)
        (source_directory / "late").write_text("x")

    monkeypatch.setattr(packing, "write_archive", write_and_modify_source)
    with pytest.raises(InputError, match="changed while"):
        pack(source_directory, tmp_path / "a.ddla")
    assert list(tmp_path.iterdir()) == [source_directory]


def test_never_overwrites_files_or_writes_into_source(
    archive_path, source_directory, hash_tree, tmp_path
):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "notes.txt").write_text("mine")
    before = hash_tree(tmp_path)
    with pytest.raises(InputError, match="replaces nothing"):
        pack(source_directory, archive_path)
    with pytest.raises(InputError, match="lies inside"):
        pack(source_directory, source_directory / "empty" / "a.ddla")
    with pytest.raises(InputError, match="replaces nothing"):
        unpack(archive_path, tmp_path / "out")
    assert hash_tree(tmp_path) == before

    (tmp_path / "out" / "notes.txt").rename(tmp_path / "out" / "mine.txt")
    unpack(archive_path, tmp_path / "out")
    assert hash_tree(tmp_path / "out").keys() == hash_tree(source_directory).keys() | {"mine.txt"}
