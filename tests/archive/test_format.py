"""Stored archives of a generated phantom. Every release must open them; never regenerate them."""

import hashlib
from pathlib import Path

import nibabel
import numpy as np
import pytest

from ddl_torch.archive import unpack
from ddl_torch.archive.format.container import FORMAT_VERSION

FORMAT_1_DIRECTORY = Path(__file__).with_name("format_1")


def test_every_format_has_stored_archives():
    stored_formats = {
        path.parent.name for path in FORMAT_1_DIRECTORY.parent.glob("format_*/*.ddla")
    }
    assert stored_formats == {f"format_{n + 1}" for n in range(FORMAT_VERSION)}


@pytest.mark.parametrize(
    ("name", "digest"),
    [
        ("lossless", "0972f39d137a4be3"),
        ("bounded", "1769574de5420620"),
        ("predicted", "6d6c924fbe2d7afc"),
        ("transformed", "4b56790047330631"),
    ],
)
def test_format_1_decodes_to_pinned_digest(name, digest, tmp_path):
    unpack(FORMAT_1_DIRECTORY / f"{name}.ddla", tmp_path)
    assert hashlib.sha256((tmp_path / "phantom.nii").read_bytes()).hexdigest().startswith(digest)
    assert (tmp_path / "notes.txt").read_text() == "A generated phantom.\n" * 9
    assert (tmp_path / "empty").is_dir()


def test_format_1_upscaling_matches_within_one_grey_level(tmp_path):
    unpack(FORMAT_1_DIRECTORY / "shrunk.ddla", tmp_path)
    last_slice = nibabel.load(tmp_path / "phantom.nii").get_fdata()[..., -1]
    with np.load(FORMAT_1_DIRECTORY / "shrunk.npz") as expected:
        np.testing.assert_allclose(last_slice, expected["last"], atol=1)
