"""The candidates of a comparison, their runs and test sets, and the settings that they share."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ddl_torch._utils.resources import list_shipped_checkpoints
from ddl_torch.evaluation.metrics import Scoring
from ddl_torch.experiments.training_plan import TrainingPlan
from ddl_torch.methods import Method, load_checkpoint
from ddl_torch.methods.checkpoint import compute_file_digest
from ddl_torch.training import ScanDataModule


@dataclass
class CheckpointCandidate:
    """A checkpoint that is scored without further training or tuning.

    Attributes:
        path: The checkpoint file.
        method: The method that it holds.
        digest: The digest of the file's contents.
    """

    path: Path
    method: Method
    digest: str

    @classmethod
    def load(cls, path: Path, settings: dict[str, Any] | None = None) -> CheckpointCandidate:
        """Load a checkpoint, and discard its validation score.

        Args:
            path: The checkpoint file.
            settings: Overrides of the method's stored settings.
        """
        method = load_checkpoint(path, **(settings or {}))
        method.provenance.validation_db = None  # it was scored on other subjects
        return cls(path, method, compute_file_digest(path))

    @property
    def label(self) -> str:
        """The name in reports. A user's file name is never used, as it may identify a patient."""
        is_shipped = self.path in list_shipped_checkpoints().values()
        return self.path.stem if is_shipped else f"{self.method.name}-{self.digest}"

    def get_identity(self) -> dict[str, Any]:
        """Return the file digest and the settings that a resumed run must match."""
        method = {"name": self.method.name} | asdict(self.method.settings)
        return {"checkpoint": self.digest, "method": method}


@dataclass(frozen=True)
class ExternalCandidate:
    """Reconstructions that another program has computed from exported measurements.

    Attributes:
        directory: The directory that holds one file for each test slice.
    """

    directory: Path


Candidate = TrainingPlan | CheckpointCandidate | ExternalCandidate


@dataclass(frozen=True)
class ComparisonContext:
    """The settings that all methods of a comparison share.

    Attributes:
        output_directory: The run's directory.
        scoring: The settings of the metrics.
        device: The device for fitting, tuning and testing.
        config_yaml: The config to record in `private/config.yaml`.
        command: The command line to show in the report, without subject names or paths.
        baseline: The label of the method that the others are compared with, if the user chose one.
        fold_count: The number of cross-validation folds, or None to choose it from the subjects.
        seed_count: The number of training seeds, or None to choose it from the data and the folds.
        launch_jobs: Executes the given number of runs in other processes, and returns when they
            have ended. None executes them in this process.
    """

    output_directory: Path
    scoring: Scoring
    device: torch.device
    config_yaml: str = ""
    command: str = ""
    baseline: str | None = None
    fold_count: int | None = None
    seed_count: int | None = None
    launch_jobs: Callable[[int], None] | None = None


class EvaluationSet(NamedTuple):
    """One set of test measurements.

    Attributes:
        name: Distinguishes it from the other sets of a sweep. Empty in a plain comparison.
        data: The data module that supplies the test slices.
        has_figures: Whether the report shows its reconstructions.
        lesion_contrast: The contrast of an inserted lesion as a fraction of the intensity range, or
            0 for none.
    """

    name: str
    data: ScanDataModule
    has_figures: bool = True
    lesion_contrast: float = 0.0


class MethodRun(NamedTuple):
    """A candidate that is trained once and then scored on one or more test sets.

    Attributes:
        label: The candidate's name in the report.
        candidate: The training plan, checkpoint or external reconstructions.
        data: The data to train and tune on.
        subdirectory: The path of its outputs below `methods/`.
        test_sets: The measurements to score it on.
    """

    label: str
    candidate: Candidate
    data: ScanDataModule
    subdirectory: str
    test_sets: list[EvaluationSet]
