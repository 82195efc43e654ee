"""Synthetic subjects, which are used when `data.path` is not set."""

import numpy as np
from scipy.ndimage import gaussian_filter

from ddl_torch.data.cbct import store_cbct
from ddl_torch.data.slice_store import SliceStore, Subject
from ddl_torch.io import create_blank_scan
from ddl_torch.preprocessing.cbct_classification import attach_volume
from ddl_torch.preprocessing.intensity_window import Window, create_hounsfield_window
from ddl_torch.tasks import CbctSuperResolution, Task

_IMAGE_SIZE, _SLICE_COUNT, _SUBJECT_COUNT, _FIELD_MM = 256, 6, 8, 280.0


def generate_phantom_subjects(store: SliceStore, task: Task, seed: int) -> list[Subject]:
    """Generate 8 phantom subjects and add their slices to a store.

    Args:
        store: The destination of the slices.
        task: The task, which decides whether guides or virtual CBCT are generated.
        seed: The seed of virtual CBCT simulation. The phantoms do not depend on it.

    Returns:
        The subjects `phantom1` to `phantom8`.
    """
    subjects = []
    for subject_number in range(1, _SUBJECT_COUNT + 1):
        volume = generate_phantom(subject_number)
        if isinstance(task, CbctSuperResolution):
            window, header = (
                create_hounsfield_window(),
                create_blank_scan(volume.shape, (_FIELD_MM / _IMAGE_SIZE,) * 3),
            )
            scan = attach_volume(header, window.denormalise(volume))
            slices = store_cbct(scan, window, "virtual CBCT", task, store, 0, seed)
        else:
            guides = iter(simulate_mr_contrast(volume)) if task.guided else None
            slices = store.add_scan(volume, Window(0, 1), _FIELD_MM, guides=guides)
        subjects.append(Subject(f"phantom{subject_number}", slices))
    return subjects


def simulate_mr_contrast(values: np.ndarray) -> np.ndarray:
    """Map CT-like intensities to an MR-like contrast, in which air and bone are both dark.

    Args:
        values: Intensities from 0 to 1, of any shape.

    Returns:
        Intensities from 0 to 1, of the same shape.
    """
    return np.sin(np.pi * values) ** 2


def generate_phantom(seed: int) -> np.ndarray:
    """Generate a textured body of intensity 0.5 with a bright shell and random ellipsoids.

    Args:
        seed: The seed that determines the anatomy.

    Returns:
        A float32 volume from 0 to 1, (6, 256, 256).
    """
    rng = np.random.default_rng(seed)
    coordinates = np.linspace(-1, 1, _IMAGE_SIZE, dtype=np.float32)
    z, y, x = np.meshgrid(
        np.linspace(-0.3, 0.3, _SLICE_COUNT), coordinates, coordinates, indexing="ij", sparse=True
    )

    def rasterise_ellipsoid(centre: np.ndarray, radii: np.ndarray, angle: float) -> np.ndarray:
        cos, sin, dx, dy = np.cos(angle), np.sin(angle), x - centre[0], y - centre[1]
        axes = dx * cos + dy * sin, dy * cos - dx * sin, z - centre[2]
        return np.less(sum((a / radius) ** 2 for a, radius in zip(axes, radii, strict=True)), 1)

    body_parameters = rng.uniform(-0.04, 0.04, 3), rng.uniform(0.7, 0.9, 3), rng.uniform(0, np.pi)
    body, interior = (
        rasterise_ellipsoid(*body_parameters),
        rasterise_ellipsoid(body_parameters[0], body_parameters[1] - 0.05, body_parameters[2]),
    )
    volume = 0.5 + 0.2 * gaussian_filter(rng.standard_normal(body.shape), (0, 3, 3))
    for size in np.geomspace(0.35, 0.02, 30):
        radii = size * rng.uniform(0.4, 1.2, 3) + (0, 0, 0.2)
        organ = rasterise_ellipsoid(rng.uniform(-0.55, 0.55, 3), radii, rng.uniform(0, np.pi))
        volume += organ * rng.normal(0, 0.12)
    volume = np.where(interior, volume.clip(0, 1), body * rng.uniform(0.8, 1))
    return gaussian_filter(volume, (0, 0.6, 0.6)).astype(np.float32)
