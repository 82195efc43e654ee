"""Store what ASTRA and RTK compute from small synthetic inputs, for tests that run without them.

It needs the `benchmark` extra, and rewrites tests/peer_outputs. Each file holds the inputs, the
peer's outputs and its version.
"""

from importlib.metadata import version
from pathlib import Path
from typing import Any

import cone
import fbp
import numpy as np
from harness import run_in_subprocess
from numpy.typing import NDArray

Arrays = dict[str, Any]

OUTPUT_DIRECTORY = Path(__file__).parents[2] / "tests" / "peer_outputs"


def project_with_astra(
    image: NDArray[np.float32], pixel_mm: float, kernel: str, *geometry: Any
) -> NDArray[np.float32]:
    """Return the (views, bins) sinogram. `geometry` is as for `astra.create_proj_geom`."""
    import astra

    height, width = (count * pixel_mm / 2 for count in image.shape)
    volume = astra.create_vol_geom(*image.shape, -width, width, -height, height)
    projector = astra.create_projector(kernel, astra.create_proj_geom(*geometry), volume)
    return astra.create_sino(image, projector)[1]


def compute_astra_projections() -> Arrays:
    """Project an off-centre ellipse along the axes, the diagonals and arbitrary angles."""
    angles = np.array([0.3, 0, np.pi / 4, np.pi / 2, 2, 0.3, 3 * np.pi / 4, np.pi, 4.1, -0.9])
    row_mm, column_mm = np.ix_(
        *(cone.create_centred_coordinates(4 * count) * 0.7 / 4 for count in (95, 122))
    )
    inside = ((column_mm - 9) / 27) ** 2 + ((row_mm - 6) / 18) ** 2 < 1
    image = (0.02 * inside.reshape(95, 4, 122, 4).mean((1, 3))).astype(np.float32)
    fan = "fanflat", 1.4, 140, angles, 120, 200 - 120
    return {
        "image": image,
        "angles": angles,
        "parallel": project_with_astra(image, 0.7, "linear", "parallel", 0.9, 131, angles),
        "fan": project_with_astra(image, 0.7, "line_fanflat", *fan),
    }


def compute_astra_letter() -> Arrays:
    """Project a letter L, which shows any flip or rotation."""
    image = np.zeros((45, 57), np.float32)
    image[8:35, 12:20] = image[27:35, 12:40] = 0.03
    degrees = np.arange(90) * 2.0
    sinogram = project_with_astra(image, 1.0, "linear", "parallel", 1.0, 81, np.radians(degrees))
    return {"image": image, "angles_deg": degrees, "sinogram": sinogram}


def compute_astra_fbp() -> Arrays:
    case = fbp.Case(96, 180, 138, slices=1, target=0)
    return {
        "sinogram": case.compute_sinograms()[0],
        "angles": case.compute_angles(),
        "image": fbp.run_astra(case)[1][0],
    }


def compute_rtk_cone() -> Arrays:
    case = cone.Case(20, 20, 35, 2.0, 50)
    outputs = cone.run_rtk(case)
    return {
        "volume": case.create_volume(),
        "analytic_projections": case.compute_projections(),
        "angles": case.compute_angles(),
        "projections": outputs["projection"][1],
        "fdk": outputs["FDK"][1],
    }


if __name__ == "__main__":
    OUTPUT_DIRECTORY.mkdir(exist_ok=True)
    for name, compute, package in (
        ("astra_projections", compute_astra_projections, "astra-toolbox"),
        ("astra_letter", compute_astra_letter, "astra-toolbox"),
        ("astra_fbp", compute_astra_fbp, "astra-toolbox"),
        ("rtk_cone", compute_rtk_cone, "itk-rtk"),
    ):
        arrays = run_in_subprocess(compute)
        peer = f"{package} {version(package)}"
        np.savez_compressed(OUTPUT_DIRECTORY / f"{name}.npz", peer=peer, **arrays)
