"""Peak memory of training on 12 GB of slices, and of `ddl infer` on 600³ voxels.

Needs GNU time, and 20 GB in the temporary directory.
"""

import tempfile
from pathlib import Path

import nibabel
import numpy as np
import torch
from harness import measure_ddl_usage, print_table

from ddl_torch.data.phantoms import generate_phantom
from ddl_torch.operators import resize


def write_volume(path: Path, seed: int, slices: int, side: int) -> None:
    """Write a phantom in HU, with independent noise so that no slice duplicates another."""
    planes = (
        2000 * resize(torch.from_numpy(generate_phantom(seed))[None], (side, side))[0].numpy()
        - 1000
    )
    volume = planes.astype(np.int16)[np.arange(slices) * len(planes) // slices]
    volume += np.random.default_rng(seed).integers(-20, 21, volume.shape, np.int16)
    nibabel.save(nibabel.Nifti1Image(volume.T, np.eye(4)), path)


def benchmark_command(voxel_count: int, command: str, directory: str) -> dict[str, object]:
    seconds, _, kilobytes = measure_ddl_usage(*command.split(), working_directory=directory)
    decoded = {"decoded GB": 4 * voxel_count / 1e9}
    return {"command": command} | decoded | {"seconds": seconds, "peak GB": kilobytes / 1e6}


if __name__ == "__main__":
    subjects, slices, side = 24, 500, 512
    with tempfile.TemporaryDirectory() as scratch:
        write_volume(Path(scratch, "cube.nii"), 0, 600, 600)
        rows = [benchmark_command(600**3, "infer denoise-unet cube.nii -o clean.nii.gz", scratch)]
        Path(scratch, "scans").mkdir()
        for seed in range(subjects):
            write_volume(Path(scratch, "scans", f"{seed}.nii"), seed, slices, side)
        training = "train task=sr method=vdsr data.path=scans trainer.max_steps=200 out=run"
        print_table([*rows, benchmark_command(subjects * slices * side**2, training, scratch)])
