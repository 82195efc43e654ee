"""Subjects, splits, augmentation and phantoms."""

from ddl_torch.data.batches import (
    Batch,
    TrainingBatches,
    build_evaluation_batch,
    select_evenly_spaced,
)
from ddl_torch.data.settings import DataSettings
from ddl_torch.data.slice_store import Slice, SliceStore, Subject
from ddl_torch.data.split import Split, load_split

__all__ = [
    "Batch",
    "DataSettings",
    "Slice",
    "SliceStore",
    "Split",
    "Subject",
    "TrainingBatches",
    "build_evaluation_batch",
    "load_split",
    "select_evenly_spaced",
]
