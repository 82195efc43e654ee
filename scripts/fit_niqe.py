"""Fit a NIQE model to scans: python scripts/fit_niqe.py SCANS... -o model.npz

Use sharp scans only: one smooth scan makes the model score blurred images as pristine.
docs/cbct.md has the command that fits the built-in model.
"""

import sys
from argparse import ArgumentParser
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from ddl_torch.errors import InputError
from ddl_torch.evaluation.niqe import NiqeModel
from ddl_torch.io import find_scans
from ddl_torch.preprocessing.intensity_window import compute_min_max_window, find_window


def iterate_scaled_slices(paths: list[Path]) -> Iterator[Tensor]:
    """Yield every slice of the scans, with the min-max scaling of `cbct_sr`."""
    for scan in (scan for path in paths for scan in find_scans(path).scans):
        window = compute_min_max_window(scan, find_window(scan))
        yield from (torch.from_numpy(window.apply_clamped(image)) for image in scan.slices())


if __name__ == "__main__":
    parser = ArgumentParser(description="Fit a NIQE model to scans.")
    parser.add_argument("scans", nargs="+", type=Path)
    parser.add_argument("-o", "--output", required=True, type=Path, help="a .npz file")
    options = parser.parse_args()
    try:
        if options.output.suffix != ".npz":
            raise InputError(f"{options.output} must end in .npz.")
        NiqeModel.fit(iterate_scaled_slices(options.scans)).save(options.output)
    except InputError as error:
        print(error, file=sys.stderr)
        sys.exit(2)
