"""Score methods on the measured 60° scan `htc2022_ta` of the Helsinki Tomography Challenge 2022.

python scripts/examples/htc2022.py DIRECTORY [METHOD ...]

The challenge's measure is the Matthews correlation with the segmentation of the full scan.
Negative values are set to zero, and Otsu's method sets the threshold without using the reference.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image
from skimage.filters import threshold_otsu

import ddl_torch
from ddl_torch.inference.infer import infer


def compute_matthews_correlation(data_directory: Path, method: str) -> float:
    with tempfile.TemporaryDirectory() as temporary_directory:
        output_path = Path(temporary_directory, "image.npy")
        infer(ddl_torch.load(method), data_directory / "htc2022_ta_sparse_example.mat", output_path)
        image = np.load(output_path).clip(min=0)
    reference = np.asarray(Image.open(data_directory / "htc2022_ta_full_recon_fbp_seg.png"))
    # For two classes, Matthews' correlation is Pearson's.
    return float(np.corrcoef((image > threshold_otsu(image)).ravel(), reference.ravel())[0, 1])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", metavar="DIRECTORY", type=Path)
    parser.add_argument("methods", nargs="*", default=["fbp", "tv", "sart_tv", "art_tv"])
    arguments = parser.parse_args()
    for name in arguments.methods:
        start = time.process_time()
        score = compute_matthews_correlation(arguments.folder, name)
        print(f"{name:<12} {score:.3f}  {time.process_time() - start:.0f} s of CPU", flush=True)
