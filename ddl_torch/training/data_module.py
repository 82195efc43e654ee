"""The one data module that every task and method shares."""

import multiprocessing
import os
import threading
from collections.abc import Iterator
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import torch
from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from ddl_torch.data import (
    Batch,
    DataSettings,
    Slice,
    Split,
    Subject,
    TrainingBatches,
    build_evaluation_batch,
    load_split,
    select_evenly_spaced,
)
from ddl_torch.errors import InputError
from ddl_torch.messages import publish_messages
from ddl_torch.tasks import Example, Task
from ddl_torch.tasks.mri.self_supervision import create_self_supervised_example


class EvaluationSlices(Dataset[Batch]):
    """Held-out slices in batches of one, since subjects differ in size.

    Args:
        items: Each slice with its subject.
        task: The task that simulates the measurements.
        seed: The seed of the measurements.
    """

    def __init__(self, items: list[tuple[Subject, Slice]], task: Task, seed: int) -> None:
        self.items, self.task, self.seed = items, task, seed

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> Batch:
        return build_evaluation_batch(*self.items[index], self.task, self.seed)


class ScanDataModule(LightningDataModule):
    """Clean slices of DICOM, NIfTI, image files or phantoms, or raw k-space, split by subject.

    Args:
        task: The task that simulates the measurements.
        settings: The paths, split and augmentation. By default, phantoms are used.
        batch_size: Items in each training batch.
        steps_per_epoch: The number of random batches that form an epoch.
        seed: The seed of the split and of the held-out measurements.

    Attributes:
        training_seed: The seed of all other randomness. It is initially `seed`.
    """

    def __init__(
        self,
        task: Task,
        settings: DataSettings | None = None,
        *,
        batch_size: int = 1,
        steps_per_epoch: int = 100,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self.task, self.settings, self.seed = task, settings or DataSettings(), seed
        self.batch_size, self.steps_per_epoch = batch_size, steps_per_epoch
        self.training_seed = seed

    @cached_property
    def split(self) -> Split:
        """The subjects of each set, which are read on first access."""
        return load_split(self.settings, self.task, self.seed)

    def setup(self, stage: str) -> None:
        """Issue a `DataWarning` for each warning about the files."""
        publish_messages(self.split.file_warnings)

    def with_task(self, task: Task) -> ScanDataModule:
        """Return a data module for another task, which reuses the split if possible.

        Args:
            task: The task. Scans are read again only if it reads them differently.
        """
        other = ScanDataModule(task, self.settings, seed=self.seed)
        if task.get_loading_settings() == self.task.get_loading_settings():
            other.split = self.split
        return other

    def with_split(self, split: Split, repeat: int = 0) -> Self:
        """Return a copy with another split and training seed.

        Args:
            split: The new split.
            repeat: The offset of `training_seed` from `seed`.
        """
        other = copy(self)
        other.split, other.training_seed = split, self.seed + repeat
        return other

    def with_test_path(self, path: str) -> Self:
        """Return a copy with an external test set.

        Args:
            path: A file or directory, all of whose subjects become the test set.
        """
        settings = replace(self.settings, test_path=path, test=[], split_file=None)
        other = load_split(settings, self.task, self.seed)
        split = replace(
            self.split, test=other.test, remarks=other.remarks, file_warnings=other.file_warnings
        )
        return self.with_split(split)

    def get_effective_task(self) -> Task:
        """Return the task, with the coil counts and any accelerations of raw files in `vary`."""
        scans = {
            (s.name, slice_record.scan): slice_record
            for s in self.split.train
            for slice_record in s.slices
        }
        kspace_slices = [
            slice_record for slice_record in scans.values() if slice_record.kind != "image"
        ]
        observed_values: dict[str, list[Any]] = (
            {"coils": sorted({p.shape[0] for p in kspace_slices})} if kspace_slices else {}
        )
        if self.split.lacks_reference():
            # Exclude the held-out samples, as scoring does. The range extends to the files' value.
            measurements = (
                create_self_supervised_example(torch.tensor(p.load_pixels())[None]).measurement
                for p in kspace_slices
            )
            observed_values["acceleration"] = sorted(
                {m.get_acquisition_parameters()["acceleration"] for m in measurements}
            )
        return replace(self.task, vary=self.task.vary | observed_values)

    def sample_fit_examples(self, device: torch.device) -> list[Example]:
        """Sample `fit_megapixels` of training examples at unit scale, for dictionaries and filters.

        Args:
            device: The device on which the examples are simulated.

        Raises:
            InputError: The training data are undersampled, and so have no reference.
        """
        if self.split.lacks_reference():
            raise InputError(
                "undersampled files hold no clean image to fit a dictionary to; use "
                "method=finetune method.weights=mri-lista, or a network."
            )
        crop = self.settings.crop
        # Larger crops than gradients use, so that few patches touch a border.
        settings = replace(self.settings, crop=crop and 2 * crop)
        seed = self.training_seed, "fit"
        batches = TrainingBatches(self.split.train, self.task, settings, 1, seed)
        examples: list[Example] = []
        pixel_count = 0
        while pixel_count < 1e6 * settings.fit_megapixels:
            examples.append(batches[len(examples)].to(device).measure().normalise_intensity())
            # Beyond 8 coils, k-space and maps would exceed the memory that the limit implies.
            pixel_count += max(
                examples[-1].target.numel(), examples[-1].measurement.data.numel() // 8
            )
        return examples

    def select_validation_slices(self) -> EvaluationSlices:
        """Select up to `settings.validation_slices` slices, evenly spaced over the subjects."""
        count = self.settings.validation_slices
        subjects = select_evenly_spaced(_split_by_origin(self.split.validation), count)
        return self._select_slices(subjects, count // len(subjects))

    def select_test_slices(self) -> EvaluationSlices:
        """Select up to `test_slices_per_subject` evenly spaced slices of each test subject."""
        return self._select_slices(
            _split_by_origin(self.split.test), self.settings.test_slices_per_subject
        )

    def build_mismatched_guide_batch(self, subject: Subject, slice_record: Slice) -> Batch:
        """Build the control of a guided method: a slice with another subject's guide.

        Args:
            subject: The subject that contains `slice_record`.
            slice_record: The slice to reconstruct.
        """
        other = next(other for other in self.split.list_subjects() if other.name != subject.name)
        return build_evaluation_batch(subject, slice_record, self.task, self.seed, other)

    def train_dataloader(self) -> DataLoader[Batch]:
        batches = TrainingBatches(
            self.split.train, self.task, self.settings, self.batch_size, self.training_seed
        )
        workers = self.settings.workers
        return DataLoader(
            batches,
            None,
            sampler=_StepSampler(self),
            num_workers=workers,
            persistent_workers=workers > 0,  # On a GPU, an epoch can be as short as worker startup.
            worker_init_fn=_watch_parent_process,
        )

    def val_dataloader(self) -> DataLoader[Batch]:
        return _create_evaluation_loader(self.select_validation_slices())

    def test_dataloader(self) -> DataLoader[Batch]:
        return _create_evaluation_loader(self.select_test_slices())

    def transfer_batch_to_device(self, batch: Batch, device: torch.device, _: int) -> Batch:
        return batch.to(device)

    def _select_slices(
        self, subjects: list[Subject], slices_per_subject: int | None
    ) -> EvaluationSlices:
        items = []
        for subject in subjects:
            # A slab counts as `depth` slices, so that slabs hardly overlap.
            count = max(
                1,
                min(slices_per_subject or len(subject.slices), len(subject.slices))
                // self.task.depth,
            )
            items += [
                (subject, slice_record)
                for slice_record in select_evenly_spaced(subject.slices, count)
            ]
        return EvaluationSlices(items, self.task, self.seed)


def _watch_parent_process(worker_index: int) -> None:
    """End this worker when the training process is killed, which releases the slice store.

    PyTorch's watchdog polls the parent process ID, which is that of the fork server. The fork
    server outlives the training process.
    """

    def exit_after_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=exit_after_parent, daemon=True).start()


def _split_by_origin(subjects: list[Subject]) -> list[Subject]:
    return [part for subject in subjects for part in subject.split_by_origin()]


def _create_evaluation_loader(slices: EvaluationSlices) -> DataLoader[Batch]:
    """Give every process all slices. Lightning's sampler would pad the shards with repeats."""
    return DataLoader(slices, None, sampler=DistributedSampler(slices, 1, 0, shuffle=False))


class _StepSampler(DistributedSampler[int]):
    """Yields batch indices from the global step, so a resumed run matches an uninterrupted one.

    Indices are interleaved across processes. Lightning replaces any sampler of another class.
    """

    def __init__(self, module: ScanDataModule) -> None:
        self.module = module

    def __len__(self) -> int:
        return self.module.steps_per_epoch

    def __iter__(self) -> Iterator[int]:
        start_index, rank, world_size = 0, 0, 1
        if trainer := self.module.trainer:
            start_index = trainer.global_step * trainer.accumulate_grad_batches
            rank, world_size = trainer.global_rank, trainer.world_size
        yield from (
            local_index * world_size + rank
            for local_index in range(start_index, start_index + len(self))
        )
