import gc
import os
from pathlib import Path

import nibabel
import numpy as np
import pytest
import torch
from hypothesis import settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # so that the CUDA kernels run on CPU tensors

if "PYTEST_XDIST_WORKER" in os.environ:  # Each worker has one core.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

settings.register_profile("quick", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("quick")


def pytest_collection_finish():
    """Exempt the imported libraries and the collected tests from every later garbage collection."""
    gc.freeze()


def pytest_unconfigure():
    """Undo the freeze, since Triton reports its uncollected objects as leaks at exit."""
    gc.unfreeze()


@pytest.fixture(scope="session")
def real_data():
    """The directory of real scans, which is not part of the repository."""
    directory = Path(os.environ.get("DDL_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not directory.is_dir():
        pytest.skip("set DDL_DATA to run the tests on real scans")
    return directory


@pytest.fixture
def load_peer_output():
    """Loads inputs and outputs of ASTRA or RTK, from scripts/benchmarks/store_peer_outputs.py."""

    def load_arrays(name):
        with np.load(Path(__file__).parent / "peer_outputs" / f"{name}.npz") as arrays:
            return dict(arrays)

    return load_arrays


@pytest.fixture
def set_thread_count():
    """Sets torch's thread count, which our kernels also use, for one test."""
    previous_count = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(previous_count)


@pytest.fixture
def create_body_phantom():
    """Creates (1, 1, H, W) images from 0 to 1: an off-centre ellipse with discs, in air."""

    def create_phantom(size=(45, 38), seed=0):
        generator = torch.Generator().manual_seed(seed)
        y, x = torch.meshgrid(*(torch.linspace(-1, 1, n) for n in size), indexing="ij")
        image = 0.5 * (((x - 0.05) / 0.7) ** 2 + ((y + 0.08) / 0.8) ** 2 < 1)
        for centre_x, centre_y, radius, value in torch.rand(8, 4, generator=generator):
            disc = (
                torch.hypot(x - 0.8 * centre_x + 0.4, y - 0.8 * centre_y + 0.4)
                < 0.05 + 0.2 * radius
            )
            image = torch.where(disc, 0.2 + 0.7 * value, image)
        return image[None, None]

    return create_phantom


@pytest.fixture
def compute_mean_psnr():
    """Computes a method's mean PSNR on examples."""
    from ddl_torch.evaluation.metrics import Scoring  # imports Triton, so after TRITON_INTERPRET

    @torch.no_grad()
    def compute_psnr(method, examples):
        scores = [Scoring().psnr(method(measurement), target) for measurement, target in examples]
        return float(torch.cat(scores).mean())

    return compute_psnr


@pytest.fixture
def write_nifti():
    """Saves (slices, rows, columns) values as an anisotropic NIfTI file."""

    def write_volume(path, values, spacing=(0.9, 0.9, 2.5)):
        path.parent.mkdir(parents=True, exist_ok=True)
        array = np.asarray(values, np.float32).T
        nibabel.save(nibabel.Nifti1Image(array, np.diag([*spacing, 1.0])), path)
        return path

    return write_volume


@pytest.fixture
def ct_directory(tmp_path, create_body_phantom, write_nifti):
    """Five subjects of three slices in HU, in a directory with special characters in its name."""
    directory = tmp_path / "Müller^Anna, (study=1)"
    for number, name in enumerate(["adams", "baker", "clark", "davis", "evans"]):
        slices = torch.cat(
            [create_body_phantom((53, 48), 3 * number + index) for index in range(3)]
        )[:, 0]
        write_nifti(directory / f"{name}.nii.gz", 2000 * slices - 1000)
    return directory
