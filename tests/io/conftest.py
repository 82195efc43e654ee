import importlib
import os
import shutil

import numpy as np
import pytest
from pydicom import Dataset, FileMetaDataset, uid


@pytest.fixture(scope="session")
def find_dcmtk_tool():
    """Return the first of the named programs that is installed. CI must have one."""

    def find_program(*names):
        if program := next(filter(None, map(shutil.which, names)), None):
            return program
        return (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs DCMTK's {names[0]}")

    return find_program


@pytest.fixture(scope="session")
def sitk():
    return (importlib.import_module if os.environ.get("CI") else pytest.importorskip)("SimpleITK")


@pytest.fixture
def volume():
    """Random int16 values, (slice, y, x), with no symmetry."""
    return np.random.default_rng(0).integers(-900, 2000, (3, 5, 7)).astype(np.int16)


@pytest.fixture
def save_dicom():
    """Save pixels as a CT image at height z. Keywords set elements, or with None remove them."""

    def save_image(
        path, pixels, z=0.0, *, syntax=None, photometric="MONOCHROME2", bits=None, **tags
    ):
        dataset = Dataset()
        dataset.file_meta = FileMetaDataset()
        dataset.set_pixel_data(pixels, photometric, bits or 8 * pixels.itemsize)
        defaults = {
            "SOPClassUID": uid.CTImageStorage,
            "Modality": "CT",
            "PatientID": "P7",
            "StudyInstanceUID": "1.2.3",
            "SeriesInstanceUID": "1.2.3.4",
            "FrameOfReferenceUID": "1.2.3.9",
            "ImagePositionPatient": [-10, 20, z],
            "ImageOrientationPatient": [1, 0, 0, 0, 1, 0],
            "PixelSpacing": [0.5, 0.75],
        }
        dataset.update({k: v for k, v in (defaults | tags).items() if v is not None})
        if syntax and syntax.is_compressed:
            dataset.compress(syntax)
        elif syntax:
            dataset.file_meta.TransferSyntaxUID = syntax
        path.parent.mkdir(parents=True, exist_ok=True)
        dataset.save_as(path, enforce_file_format=True)
        return dataset

    return save_image


@pytest.fixture
def series(tmp_path, volume, save_dicom):
    """A directory of `volume` at z = 30, 32, 34, with suffixless names in another order."""
    directory = tmp_path / "Müller^李, a=b"
    for index, name in enumerate(["IM2", "IM3", "IM1"]):
        save_dicom(directory / name, volume[index], 30 + 2 * index, InstanceNumber=3 - index)
    return directory
