"""Mean PSNR of the untrained methods' generic defaults, on central crops of Set5 in greyscale."""

import os
from pathlib import Path

import numpy as np
import torch
from harness import print_table
from PIL import Image
from torch import Tensor

import ddl_torch
from ddl_torch.operators import Blur, Operator
from ddl_torch.tasks import Measurement

SIZE = 96
METHODS = ("cg", "tv", "dictionary", "pnp")


def load_crops() -> Tensor:
    """Return (5, 1, SIZE, SIZE) images from 0 to 1."""
    crops = []
    for path in sorted((Path(os.environ["DDL_DATA"]) / "sr" / "Set5").iterdir()):
        image = np.asarray(Image.open(path).convert("L"), np.float32) / 255
        top, left = ((length - SIZE) // 2 for length in image.shape)
        crops.append(image[None, top : top + SIZE, left : left + SIZE])
    return torch.from_numpy(np.stack(crops))


def build_problems() -> dict[str, tuple[Operator, float]]:
    """Return each operator with the noise sigma of its data."""
    matrix = torch.randn(round(0.24 * SIZE**2), SIZE**2) / SIZE
    projections = Operator.from_functions(
        lambda x: x.flatten(1) @ matrix.T,
        lambda y: (y @ matrix).view(-1, 1, SIZE, SIZE),
        domain_shape=(1, SIZE, SIZE),
    )
    return {
        "motion blur": (Blur((SIZE, SIZE), torch.eye(9) / 9), 0.01),
        "24% random projections": (projections, 0.002),
    }


def compute_mean_psnr(images: Tensor, references: Tensor) -> float:
    return float(-10 * (images - references).square().mean((1, 2, 3)).log10().mean())


if __name__ == "__main__":
    torch.manual_seed(0)
    references, rows = load_crops(), []
    for problem, (operator, sigma) in build_problems().items():
        data = operator(references)
        data += sigma * torch.randn_like(data)
        for noise_sigma in (sigma, None):
            measurement = Measurement.from_operator(data, operator, noise_sigma)
            row: dict[str, object] = {"operator": problem, "noise_sigma": str(noise_sigma)}
            for name in METHODS:
                row[name] = compute_mean_psnr(ddl_torch.load(name)(measurement), references)
            rows.append(row)
    print_table(rows)
