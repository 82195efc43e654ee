import os

import pytest

from ddl_torch.io.files.atomic import stage_output, write_atomically


@pytest.fixture(autouse=True)
def permissive_umask():
    previous = os.umask(0o002)
    yield
    os.umask(previous)


def test_second_writer_keeps_a_live_staging_directory(tmp_path):
    with write_atomically(tmp_path / "first.txt") as first:
        first.write_text("first")
        with write_atomically(tmp_path / "second.txt") as second:
            second.write_text("second")
    contents = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert contents == {"first.txt": "first", "second.txt": "second"}


def test_error_removes_created_directories(tmp_path):
    def write_and_fail():
        with (
            stage_output(tmp_path / "a" / "maps.npy"),
            write_atomically(tmp_path / "a/b/c.npy") as path,
        ):
            path.write_text("partial")
            raise KeyError

    with pytest.raises(KeyError):
        write_and_fail()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("source_mode", "file_mode", "directory_mode"),
    [(0o664, 0o664, 0o775), (0o444, 0o644, 0o755), (0o640, 0o640, 0o750), (0o400, 0o600, 0o700)],
)
def test_output_permissions_are_no_wider_than_source(
    tmp_path, source_mode, file_mode, directory_mode
):
    source = tmp_path / "source"
    source.touch(source_mode)
    with write_atomically(tmp_path / "file", [source]) as path:
        path.touch()
    with write_atomically(tmp_path / "directory", [source]) as path:
        path.mkdir()
    modes = [(tmp_path / name).stat().st_mode & 0o777 for name in ("file", "directory")]
    assert modes == [file_mode, directory_mode]


def test_replaced_file_stays_private(tmp_path):
    (tmp_path / "file").touch(0o600)
    with write_atomically(tmp_path / "file") as path:
        path.touch()
    assert (tmp_path / "file").stat().st_mode & 0o777 == 0o600
