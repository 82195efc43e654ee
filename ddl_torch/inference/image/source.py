"""Images as measurements, with their units, colour, transparency, noise and missing pixels."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ddl_torch.inference.image import colour
from ddl_torch.inference.image.inpainting_masks import InpaintingMask
from ddl_torch.inference.image.task_selection import ImageProblem
from ddl_torch.inference.source import Solve, Source
from ddl_torch.io import Scan
from ddl_torch.io.image.channels import convert_channels, has_colour, join_alpha, split_alpha
from ddl_torch.messages import WarningMessage
from ddl_torch.preprocessing.intensity_window import (
    Units,
    compute_min_max_window,
    describe_inferred_units,
    find_window,
)
from ddl_torch.preprocessing.stuck_pixels import replace_stuck_pixels
from ddl_torch.tasks import (
    DeblurMeasurement,
    DenoiseMeasurement,
    InpaintMeasurement,
    Measurement,
    SrMeasurement,
    estimate_noise,
)
from ddl_torch.tasks.image.noise_estimation import estimate_ct_noise
from ddl_torch.tasks.image.sr import compute_upscaled_size

_CHROMA_OFFSET = 0.5  # puts zero chroma in the middle of the range that methods are trained on


class _Slice(NamedTuple):
    stored: np.ndarray  # as read, with stuck pixels replaced
    known: np.ndarray
    images: Tensor  # (1 or 3, 1, rows, columns): luma and any chroma, from 0 to about 1
    noise: Tensor  # (1 or 3,), in the same range
    alpha: np.ndarray | None


class ImageSource(Source[_Slice]):
    """Restores luma and chroma as separate grey images. Alpha bypasses the method.

    Args:
        scan: The input, whose `slices` are grey.
        problem: The task and its parameters.
        units: "hu", "relative" or "auto", which select the intensity window.
        device: Where measurements are created.
        in_colour: Whether the result keeps colour and alpha. Otherwise it is luma.
        keep_stuck_pixels: Whether to skip the search for stuck pixels.
    """

    def __init__(
        self,
        scan: Scan,
        problem: ImageProblem,
        units: Units,
        device: torch.device,
        *,
        in_colour: bool,
        keep_stuck_pixels: bool = False,
    ) -> None:
        self.scan = scan.in_colour()  # The noise estimate needs colour even for a grey result.
        self.problem, self.device = problem, device
        files, self.mask_notes = (*scan.files, *problem.files), list[str]()
        self.read_known: Callable[[], Iterator[np.ndarray]] | None = None
        if isinstance(problem.mask, Path):
            mask_file = InpaintingMask(problem.mask, scan)
            self.read_known, self.mask_notes = mask_file.iterate_known_masks, mask_file.notes
            files += mask_file.mask.files
        elif problem.mask is not None:
            self.read_known = partial(map, np.logical_not, problem.mask)
        self.noise_estimates: list[float] = []
        self.keep_stuck_pixels, self.stuck_pixel_count = keep_stuck_pixels, 0
        if self.read_known:
            pairs = zip(scan.slices(self.read_known()), self.read_known(), strict=True)
            values = (replace_stuck_pixels(plane, known)[0][known] for plane, known in pairs)
            self.window = find_window(scan, units, values)
        else:
            self.window = find_window(scan, units)
        self.units_notes = describe_inferred_units(scan, self.window, units)
        if problem.min_max:
            self.window = compute_min_max_window(scan, self.window)

        header = replace(self.scan if in_colour else scan, files=files)
        if problem.family == "sr":
            header = header.resize_grid(*compute_upscaled_size(scan.shape[1:], problem.scale))
        super().__init__(replace(header, units="HU") if self.window.hounsfield else header)

    def create_messages(self) -> list[str]:
        notes = [*self.header.notes, *self.problem.notes, *self.mask_notes, *self.units_notes]
        if self.stuck_pixel_count:
            notes.append(
                WarningMessage(
                    f"stuck pixels that are masked and filled from their neighbours: "
                    f"{self.stuck_pixel_count}"
                )
            )
        if self.noise_estimates:
            limits = dict.fromkeys(f"{select(self.noise_estimates):.3g}" for select in (min, max))
            units = {"HU": "HU", "grey": "grey levels", None: "in the file's units"}
            sigma_range = f"{' to '.join(limits)} {units[self.header.units]}"
            notes.append(f"the noise is estimated at {sigma_range}; --noise overrides this")
        return notes

    def read_slices(self) -> Iterator[_Slice]:
        if self.read_known:
            stored = self.scan.slices(self.read_known())
            return map(self._split_channels, stored, self.read_known(), strict=False)
        all_known = np.ones(self.scan.shape[1:], bool)
        return map(self._split_channels, self.scan.slices(), repeat(all_known))

    def reconstruct_slab(self, slab: list[_Slice], solve: Solve) -> Iterator[np.ndarray]:
        planes = [solve(self._create_measurement(slab, 0))]
        for channel in range(1, max(len(item.images) for item in slab)):
            measurement = self._create_measurement(slab, channel)
            # On Set5, a network for chroma gains 0.2 dB of RGB PSNR, and triples the time.
            is_bicubic = self.problem.family == "sr"
            planes.append(measurement.reconstruct_direct() if is_bicubic else solve(measurement))
        return map(self._join_channels, slab, torch.stack(planes, 1), strict=False)

    def _repair_slice(self, stored: np.ndarray, known: np.ndarray) -> None:
        """Replace the stuck pixels of each colour channel in place, and count them."""
        intensities, alpha = split_alpha(stored)
        visible = known if alpha is None else known & (alpha > 0)
        stuck_indices: set[int] = set()
        for channel in np.moveaxis(intensities, 2, 0):
            repaired, indices = replace_stuck_pixels(channel, visible, self.window.span)
            channel.flat[indices] = repaired.flat[indices]
            stuck_indices.update(indices.tolist())
        self.stuck_pixel_count += len(stuck_indices)

    def _split_channels(self, stored: np.ndarray, known: np.ndarray) -> _Slice:
        if not self.keep_stuck_pixels:
            self._repair_slice(stored, known)
        intensities, alpha = split_alpha(stored)
        intensities = self.window.replace_padding(intensities, noisy=self.problem.noise != 0)
        is_visible = known
        if alpha is None or self.header.channels == 1:
            alpha = None
        else:
            # Fully transparent pixels are arbitrary, often black, and would bleed into the others.
            is_visible = known & (alpha > 0)
            intensities = colour.fill_hidden_pixels(intensities, is_visible)
            alpha = colour.fill_hidden_pixels(alpha, known)[..., 0]
        planes = colour.rgb_to_luma_chroma(intensities)
        gains = colour.NOISE_GAINS if planes.shape[2] > 1 else torch.ones(1)
        if not has_colour(self.header.channels):
            planes, gains = planes[..., :1], gains[:1]
        chroma = planes[..., 1:] / np.float32(self.window.span) + _CHROMA_OFFSET
        images = colour.channels_to_batch(np.dstack([self.window.apply(planes[..., :1]), chroma]))
        noise = self._get_noise_sigma(images, gains, intensities, is_visible)
        return _Slice(stored, known, images, noise, alpha)

    def _get_noise_sigma(
        self, images: Tensor, gains: Tensor, intensities: np.ndarray, is_visible: np.ndarray
    ) -> Tensor:
        """Return each plane's sigma. The given and reported ones are those of a stored channel."""
        if self.problem.noise is not None:
            return gains * (self.problem.noise / self.window.span)
        # Luma and chroma do not show where one channel saturates.
        is_extreme = (intensities == intensities.min()) | (intensities == intensities.max())
        is_clipped = is_extreme.any(2) | ~is_visible
        visible_images = images * colour.channels_to_batch(is_visible)
        noise = estimate_noise(visible_images, colour.channels_to_batch(is_clipped)).flatten()
        if self.window.hounsfield:
            tissue_sigma = estimate_ct_noise(torch.tensor(intensities[..., 0]))
            noise = noise.clamp(min=float(tissue_sigma) / self.window.span)
        self.noise_estimates.append(float(noise[0] / gains[0]) * self.window.span)
        return noise

    def _create_measurement(self, slab: list[_Slice], channel: int) -> Measurement:
        """Batch one luma or chroma channel of consecutive slices."""
        images = torch.full((len(slab), *slab[0].images.shape[1:]), _CHROMA_OFFSET)
        noise = torch.zeros(len(slab))
        for index, item in enumerate(slab):
            if channel < len(item.images):
                images[index], noise[index] = item.images[channel], item.noise[channel]
        images, problem = images.to(self.device), self.problem
        if problem.family == "sr":
            return SrMeasurement.from_images(images, problem.scale)
        if problem.family == "denoise":
            return DenoiseMeasurement.from_images(images, noise=noise)
        if problem.family == "deblur":
            return DeblurMeasurement.from_images(images, problem.blur, noise=noise)
        known = torch.cat([colour.channels_to_batch(item.known) for item in slab])
        return InpaintMeasurement.from_images(images, known, noise=noise)

    def _join_channels(self, item: _Slice, images: Tensor) -> np.ndarray:
        planes, header = colour.batch_to_channels(images[: len(item.images)]), self.header
        chroma = (planes[..., 1:] - _CHROMA_OFFSET) * np.float32(self.window.span)
        intensities = colour.luma_chroma_to_rgb(
            np.dstack([self.window.denormalise(planes[..., :1]), chroma])
        )
        alpha = colour.resize_alpha(item.alpha, header.shape[1:], header.dtype)
        joined = join_alpha(self.window.replace_padding(intensities), alpha)
        result = convert_channels(joined, header.channels, header.dtype)
        if self.read_known and self.problem.noise == 0:
            stored = convert_channels(item.stored, header.channels, header.dtype)
            result[item.known] = stored[item.known]
        return result
