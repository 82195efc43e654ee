"""Simulate the tasks whose measurements are images themselves."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from ddl_torch._utils.console import track_progress
from ddl_torch.inference.image import colour
from ddl_torch.io import Scan, supports_colour, write_scan
from ddl_torch.io.image.channels import convert_channels, join_alpha, split_alpha
from ddl_torch.operators import resize
from ddl_torch.preprocessing.intensity_window import Window
from ddl_torch.tasks import Deblur, Seed, SuperResolution, Task
from ddl_torch.tasks.image.base import Restoration


def write_degraded(task: Task, scan: Scan, window: Window, output: Path, seed: int) -> list[str]:
    """Degrade each colour channel independently, and write the result in the file's units.

    Args:
        task: A super-resolution or restoration task.
        scan: The clean image.
        window: The scan's intensity window. The task's noise sigma is relative to its span.
        output: The image file or directory to write.
        seed: Seed of the noise and of an inpainting mask.

    Returns:
        Messages for the user.
    """
    scan = scan.in_colour() if supports_colour(output) else scan
    header, notes = replace(scan, units="HU") if window.hounsfield else scan, list(scan.notes)
    if isinstance(task, SuperResolution):
        header = header.resize_grid(*task.compute_downscaled_size(scan.shape[1:]))
        description = f"shrunk {task.scale:g} times"
    else:
        assert isinstance(task, Restoration)
        description = f"simulated for {task.name}"
        if noise_sigma := task.noise * window.span:
            notes.append(f"the noise has a deviation of {noise_sigma:.4g} in the file's units")

    def degrade_slice(index: int, plane: np.ndarray) -> np.ndarray:
        pixels, alpha = split_alpha(plane)
        if alpha is not None:
            pixels = colour.fill_hidden_pixels(pixels, alpha > 0)
        if isinstance(task, Deblur):
            pixels = window.replace_padding(pixels)
        images = colour.channels_to_batch(pixels[..., :1] if colour.is_grey(pixels) else pixels)
        if isinstance(task, Restoration):
            seeds = [Seed(str(seed), 3 * index + channel) for channel in range(len(images))]
            data = task.degrade(images, seeds, window.span)
        else:
            data = resize(images, header.shape[1:])
        alpha = colour.resize_alpha(alpha, header.shape[1:], header.dtype)
        return convert_channels(
            join_alpha(colour.batch_to_channels(data), alpha), scan.channels, scan.dtype
        )

    planes = track_progress(scan.slices(), task.name, scan.shape[0])
    images = (degrade_slice(index, plane) for index, plane in enumerate(planes))
    return notes + write_scan(output, header, images, description=description)
