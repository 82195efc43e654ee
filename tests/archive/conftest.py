import hashlib

import nibabel
import numpy as np
import pytest
from pydicom import Dataset, FileMetaDataset, uid
from scipy import ndimage


@pytest.fixture(scope="session")
def create_phantom():
    """Return a factory of noisy cylindrical volumes in HU, with correlated adjacent slices."""

    def create_volume(shape=(10, 48, 56), noise=12.0, seed=0):
        rng = np.random.default_rng(seed)
        texture = ndimage.gaussian_filter(rng.normal(size=shape), (4, 1.5, 1.5))
        y, x = np.meshgrid(*(np.linspace(-1, 1, n) for n in shape[1:]), indexing="ij")
        support = ndimage.gaussian_filter((np.hypot(y, x) < 0.7).astype(float), 1)
        values = support * (1100 + 250 * texture / texture.std()) - 1000
        return np.rint(values + rng.normal(0, noise, shape)).astype(np.int16)

    return create_volume


@pytest.fixture(scope="session")
def save_series():
    """Return a CT series writer. File names run against slice order; keywords set elements."""

    def save(directory, volume, syntax=uid.ExplicitVRLittleEndian, series="1.2.3.4", **tags):
        directory.mkdir(parents=True, exist_ok=True)
        paths = []
        for index, plane in enumerate(volume):
            dataset = Dataset()
            dataset.file_meta = FileMetaDataset()
            dataset.set_pixel_data(plane, "MONOCHROME2", 8 * plane.itemsize)
            default_tags = {
                "SOPClassUID": uid.CTImageStorage,
                "SOPInstanceUID": f"{series}.{index + 1}",
                "Modality": "CT",
                "ImageType": ["ORIGINAL", "PRIMARY", "AXIAL"],
                "PatientID": "P7",
                "StudyInstanceUID": "1.2.3",
                "SeriesInstanceUID": series,
                "InstanceNumber": index + 1,
                "ImagePositionPatient": [-10, 20, 0.5 * index],
                "ImageOrientationPatient": [1, 0, 0, 0, 1, 0],
                "PixelSpacing": [0.25, 0.25],
                "RescaleSlope": 1,
                "RescaleIntercept": 0,
            }
            dataset.update(default_tags | tags)
            if syntax.is_compressed:
                dataset.compress(syntax, generate_instance_uid=False)
            else:
                dataset.file_meta.TransferSyntaxUID = syntax
            paths.append(directory / f"IM{len(volume) - index}")
            dataset.save_as(paths[-1], enforce_file_format=True)
        return paths

    return save


@pytest.fixture(scope="session")
def save_nifti():
    def save(path, volume):
        path.parent.mkdir(parents=True, exist_ok=True)
        nibabel.save(nibabel.Nifti1Image(volume.T, np.diag([0.3, 0.3, 0.5, 1])), path)
        return path

    return save


@pytest.fixture
def source_directory(tmp_path, create_phantom, save_series, save_nifti):
    """A directory with a DICOM series, a NIfTI file, non-image files and an empty directory."""
    directory = tmp_path / "Müller^李, a=b"
    save_series(directory / "patient 1", create_phantom())
    save_nifti(directory / "patient 2" / "scan.nii", create_phantom((6, 31, 29), seed=1))
    (directory / "empty").mkdir()
    (directory / ".hidden").write_bytes(b"")
    (directory / "viewer.exe").write_bytes(np.random.default_rng(0).bytes(3000))
    (directory / "notes.txt").write_text("upper jaw\r\n" * 40)
    return directory


@pytest.fixture(scope="session")
def hash_tree():
    """Return a function that maps each path below a directory to its SHA-256, or to False."""

    def hash_files(directory):
        return {
            str(path.relative_to(directory)): path.is_file()
            and hashlib.sha256(path.read_bytes()).hexdigest()
            for path in directory.rglob("*")
        }

    return hash_files
