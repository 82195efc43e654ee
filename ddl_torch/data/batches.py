"""Batches of clean images with their seeds. Measurements are simulated on the device."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from ddl_torch._utils.devices import disable_autocast
from ddl_torch.data.augmentation import augment_image, augment_kspace
from ddl_torch.data.settings import DataSettings
from ddl_torch.data.slice_store import Slice, Subject
from ddl_torch.operators import crop_or_pad
from ddl_torch.tasks import Example, Seed, Task
from ddl_torch.tasks.base import create_generator, draw_index


@dataclass(frozen=True)
class Batch:
    """Clean images and all that is needed to simulate their measurements.

    Attributes:
        task: The task that simulates the measurements.
        images: Clean images, (batch, channels, [slices,] H, W), or complex raw k-space.
        field_mm: Field of view of each item in mm, (batch,).
        seeds: The measurement seed of each item.
        levels: `Slice.levels` of each item, (batch,). If set, the data are quantised.
    """

    task: Task
    images: Tensor
    field_mm: Tensor
    seeds: list[Seed]
    levels: Tensor | None = None

    def to(self, device: torch.device) -> Batch:
        """Return a copy with `images` and `field_mm` on `device`.

        Args:
            device: The target device.
        """
        return replace(self, images=self.images.to(device), field_mm=self.field_mm.to(device))

    @torch.no_grad()
    def measure(self) -> Example:
        """Simulate the measurements without autocast, and return them with their targets."""
        with disable_autocast(self.images.device):
            example = self.task.simulate(self.images, self.field_mm, self.seeds)
        return (
            example if self.levels is None else example.quantise_data(self.levels.to(self.images))
        )


class TrainingBatches(Dataset[Batch]):
    """An infinite dataset of augmented batches, each determined by the seed and its index.

    Subjects are sampled uniformly, regardless of their slice counts.

    Args:
        subjects: The training subjects.
        task: The task, whose `vary` settings are sampled for each batch.
        settings: The augmentation settings.
        batch_size: Items in each batch.
        seed: Any value with a stable `repr`.
    """

    def __init__(
        self,
        subjects: list[Subject],
        task: Task,
        settings: DataSettings,
        batch_size: int,
        seed: object,
    ) -> None:
        self.subjects, self.task, self.settings = subjects, task, settings
        self.batch_size, self.seed = batch_size, seed

    def __getitem__(self, batch_index: int) -> Batch:
        generator = create_generator(self.seed, "batch", batch_index)
        task = self.task.draw_variant(generator)
        images, slice_records = [], []
        subjects = self.subjects
        for _ in range(self.batch_size):
            subject = subjects[draw_index(len(subjects), generator)]
            slice_record = subject.slices[draw_index(len(subject.slices), generator)]
            pixels = _load_planes(subject, slice_record, task.depth)
            if slice_record.kind == "image":
                planes = augment_image(pixels, self.settings, generator)
            else:
                # Only slices of one scan have the same coils and matrix. Undersampled slices are
                # not flipped, so that their held-out samples are never trained on.
                subjects = [replace(subject, slices=_get_scan_slices(subject, slice_record))]
                flips = self.settings.flips and slice_record.kind == "kspace"
                planes = augment_kspace(
                    pixels, generator, flips=flips, transposes=self.batch_size == 1
                )
            images.append(_frame_planes(planes, task))
            slice_records.append(slice_record)
        size = max(image.shape[-2] for image in images), max(image.shape[-1] for image in images)
        stacked = torch.cat([crop_or_pad(image, size) for image in images])
        seeds = [Seed(f"{self.seed} {batch_index} {item}") for item in range(self.batch_size)]
        return _build_batch(task, stacked, slice_records, seeds)


def build_evaluation_batch(
    subject: Subject,
    slice_record: Slice,
    task: Task,
    seed: int,
    guide_subject: Subject | None = None,
) -> Batch:
    """Build a batch of one slice without augmentation.

    Its measurement depends only on the seed, the subject and the task.

    Args:
        subject: The subject that contains `slice_record`.
        slice_record: The slice, or the centre of the slab for a 3D task.
        task: The task that simulates the measurement.
        seed: The seed of the run.
        guide_subject: A subject whose guide, at the same relative position, replaces the slice's.

    Returns:
        A batch of size 1.
    """
    image = _frame_planes(torch.tensor(_load_planes(subject, slice_record, task.depth))[None], task)
    if guide_subject is not None:
        guide_index = (
            subject.slices.index(slice_record) * len(guide_subject.slices) // len(subject.slices)
        )
        image[:, 1] = task.prepare_images(
            torch.tensor(guide_subject.slices[guide_index].load_pixels())[None]
        )[:, 1]
    measurement_seed = Seed(
        f"{seed} {subject.slices[0].digest} {slice_record.scan}", slice_record.index
    )
    return _build_batch(task, image, [slice_record], [measurement_seed])


def _build_batch(
    task: Task, images: Tensor, slice_records: list[Slice], seeds: list[Seed]
) -> Batch:
    levels = (
        torch.tensor([slice_record.levels for slice_record in slice_records])
        if slice_records[0].levels
        else None
    )
    return Batch(
        task,
        images,
        torch.tensor([slice_record.field_mm for slice_record in slice_records]),
        seeds,
        levels,
    )


def _load_planes(subject: Subject, slice_record: Slice, depth: int) -> np.ndarray:
    """Load a slice with any guide, or the `depth` slices around it, as (planes, H, W).

    A scan with too few slices is padded by reflection. K-space is ([slices,] coils, H, W).
    """
    if depth == 1:
        return slice_record.load_pixels().reshape(-1, *slice_record.shape[-2:])
    volume_slices = [
        other
        for other in _get_scan_slices(subject, slice_record)
        if other.volume == slice_record.volume
    ]
    start_index = max(
        0, min(volume_slices.index(slice_record) - depth // 2, len(volume_slices) - depth)
    )
    slab = np.stack(
        [other.load_pixels() for other in volume_slices[start_index : start_index + depth]]
    )
    missing_count = depth - len(slab)
    padding = missing_count // 2, missing_count - missing_count // 2
    return np.pad(slab, [padding, *[(0, 0)] * (slab.ndim - 1)], "symmetric")


def _get_scan_slices(subject: Subject, slice_record: Slice) -> list[Slice]:
    return [other for other in subject.slices if other.scan == slice_record.scan]


def _frame_planes(planes: Tensor, task: Task) -> Tensor:
    if task.depth > 1:
        planes = planes.transpose(1, 2) if planes.is_complex() else planes[:, None]
    return task.prepare_images(planes)


def select_evenly_spaced[T](items: list[T], count: int | None) -> list[T]:
    """Select the middle item of each of `count` equal parts of a list.

    Args:
        items: The list to sample.
        count: The maximum number of items, or None for all.

    Returns:
        The selected items, in their original order.
    """
    if count is None or count >= len(items):
        return items
    return [items[(2 * part + 1) * len(items) // (2 * count)] for part in range(count)]
