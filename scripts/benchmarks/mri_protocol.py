"""Shared parts of the MRI benchmarks: measured scans, masks, PSNR and a BART runner."""

import os
import resource
import subprocess
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ddl_torch.io import open_kspace
from ddl_torch.io.arrays import cfl
from ddl_torch.operators import centred_ifft
from ddl_torch.tasks.base import create_generator
from ddl_torch.tasks.mri.coils import root_sum_of_squares
from ddl_torch.tasks.mri.sampling_masks import SamplingPattern, create_sampling_mask

VALIDATION_SCANS = {
    "graz_t2_brain4": "t2brainRawdata.mat",
    "chiew_brain16": "raw_data.mat",
    "iraki_prescan16": "preScanRefData.npy",
}
TEST_SCANS = {
    "espirit_brain8": "full.cfl",
    "lustig_alias8": "brain_alias_8ch.mat",
    "larson_sag1": "se_t1_sag_data.mat",
}


@cache
def load_measured_kspace(name: str) -> Tensor:
    """Load a fully sampled scan as (coils, H, W) k-space."""
    path = Path(os.environ["DDL_DATA"], "kspace", name, (VALIDATION_SCANS | TEST_SCANS)[name])
    ((kspace, _),) = open_kspace(path, oversampling=2 if "graz" in name else None).slices()
    return torch.from_numpy(kspace)


def undersample_kspace(
    full_kspace: Tensor, pattern: SamplingPattern, acceleration: float
) -> Tensor:
    """Apply a mask with 24 ACS lines, or 12 if a small matrix has too few samples for 24."""
    size = tuple(full_kspace.shape[1:])
    acs_size = 24 if pattern == "regular" or min(size) > 100 else 12
    return full_kspace * create_sampling_mask(
        size, pattern, acceleration, acs_size, create_generator(0)
    )


def compute_masked_psnr(image: Tensor, full_kspace: Tensor) -> float:
    """Compute the scaled PSNR where the full root sum of squares exceeds 10% of its peak."""
    reference = root_sum_of_squares(centred_ifft(full_kspace))[0]
    foreground = reference > 0.1 * reference.max()
    return compute_scaled_psnr(image.squeeze()[foreground], reference[foreground])


def compute_scaled_psnr(image: Tensor, reference: Tensor) -> float:
    """Compute the PSNR of magnitudes after least-squares scaling, as BART's scale is arbitrary."""
    values, expected = (tensor.abs().flatten().double() for tensor in (image, reference))
    error = values * (values @ expected) / (values @ values) - expected
    return float(20 * torch.log10(expected.max() / error.square().mean().sqrt()))


class Bart:
    """Runs BART in a temporary directory, where `k` holds the given (coils, H, W) k-space."""

    def __init__(self, kspace: Tensor) -> None:
        self._temporary_directory = tempfile.TemporaryDirectory()
        self.directory = Path(self._temporary_directory.name)
        cfl.write(self.directory / "k.cfl", (1, *kspace.shape), [kspace.numpy()])

    def run_command(self, command: str) -> float:
        """Run a BART command, and return its CPU time in seconds."""
        before = get_child_cpu_seconds()
        subprocess.run(
            ["bart", *command.split()], cwd=self.directory, check=True, capture_output=True
        )
        return get_child_cpu_seconds() - before

    def read_array(self, name: str) -> Tensor:
        """Read a BART array as (sets, coils, H, W)."""
        array = np.array(cfl.open_cfl_pair(self.directory / f"{name}.cfl").read())
        return torch.from_numpy(array.reshape(*array.shape[:2], *array.shape[3:5])).permute(
            3, 2, 0, 1
        )

    def reconstruct_magnitude(self, command: str) -> Tensor:
        """Run a command that lacks its output argument, and return the magnitude over sets."""
        self.run_command(f"{command} x")
        return root_sum_of_squares(self.read_array("x")[:, 0])


def get_child_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def search_best_weight(
    score: Callable[[float], float], initial_weight: float
) -> tuple[float, float]:
    """Double or halve the weight while the score improves, and return (score, weight)."""
    score_at = cache(lambda exponent: score(initial_weight * 2**exponent))
    exponent = 0
    while (
        abs(exponent) < 8
        and (best := max((exponent, exponent - 1, exponent + 1), key=score_at)) != exponent
    ):
        exponent = best
    return score_at(exponent), initial_weight * 2**exponent
