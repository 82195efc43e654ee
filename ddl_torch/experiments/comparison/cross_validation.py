"""The cross-validation folds and the seeds with which each method is trained."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Self

from ddl_torch.data import Split
from ddl_torch.data.folds import create_folds
from ddl_torch.data.split import list_digests
from ddl_torch.errors import InputError
from ddl_torch.experiments.comparison.candidates import (
    Candidate,
    ComparisonContext,
    ExternalCandidate,
    MethodRun,
)
from ddl_torch.experiments.training_plan import TrainingPlan
from ddl_torch.training import ScanDataModule

# A drawn split with fewer test subjects is replaced by cross-validation.
_MIN_TEST_SUBJECTS = 8
_DEFAULT_FOLD_COUNT, _DEFAULT_SEED_COUNT = 5, 3


@dataclass(frozen=True)
class RepetitionPlan:
    """The folds and seeds of a comparison. Every fold trains from different seeds.

    Attributes:
        folds: The cross-validation splits. If empty, each run keeps its own split.
        seed_count: The number of trainings in each fold.
        no_folds_reason: The report's note on why cross-validation was skipped, if it was.
    """

    folds: list[Split] = field(default_factory=list)
    seed_count: int = 1
    no_folds_reason: str = ""

    @classmethod
    def from_data(
        cls, data: ScanDataModule, candidates: Iterable[Candidate], context: ComparisonContext
    ) -> Self:
        """Choose the folds and the number of seeds, unless the user has set them.

        Args:
            data: The data whose subjects are divided into folds.
            candidates: If one has seen any of the subjects, the default is a single split.
            context: Supplies the requested numbers of folds and seeds.

        Raises:
            InputError: If folds are requested with too few subjects, or with a chosen split.
        """
        split, fold_count, reason = data.split, context.fold_count, ""
        subjects = split.list_subjects()
        if fold_count is None:
            has_few_subjects = (
                split.is_random and data.settings.path and len(split.test) < _MIN_TEST_SUBJECTS
            )
            fold_count = min(_DEFAULT_FOLD_COUNT, len(subjects)) if has_few_subjects else 1
            slice_digests = set(list_digests(subjects))
            if has_few_subjects and any(
                slice_digests & _get_seen_digests(candidate) for candidate in candidates
            ):
                fold_count, reason = (
                    1,
                    "No cross-validation: a checkpoint has seen some of the subjects.",
                )
        elif fold_count > 1 and not (split.is_random and fold_count <= len(subjects)):
            raise InputError(
                f"folds={fold_count} needs at least {max(fold_count, 3)} subjects, and no chosen "
                "validation or test subjects."
            )
        seed_count = context.seed_count or (
            1 if fold_count > 1 or data.settings.path is None else _DEFAULT_SEED_COUNT
        )
        return cls(create_folds(split, fold_count) if fold_count > 1 else [], seed_count, reason)

    def expand_runs(self, runs: Sequence[MethodRun]) -> list[tuple[int, MethodRun]]:
        """Repeat each run in every fold and, if it learns from data, from every seed.

        Args:
            runs: The runs to repeat.

        Returns:
            Pairs of a seed index and a run. Every method occurs once before any occurs twice.
        """
        return [
            (seed, self._build_repetition(run, fold, seed))
            for seed in range(self.seed_count)
            for fold in range(len(self.folds) or 1)
            for run in runs
            if seed == 0 or needs_training(run.candidate)
        ]

    def _build_repetition(self, run: MethodRun, fold: int, seed: int) -> MethodRun:
        label, candidate, data, subdirectory, test_sets = run
        if self.folds:
            data = data.with_split(self.folds[fold])
            test_sets = [
                test_set._replace(data=test_set.data.with_split(data.split))
                for test_set in test_sets
            ]
        if repetition := seed * max(len(self.folds), 1) + fold:
            data = data.with_split(data.split, repetition)
            subdirectory += f"/fold-{fold + 1}" * bool(fold) + f"/seed-{seed + 1}" * bool(seed)
            if isinstance(candidate, TrainingPlan):
                candidate = candidate.with_seed(data.training_seed)
        return MethodRun(label, candidate, data, subdirectory, test_sets)

    def list_notes(self, runs: Sequence[MethodRun]) -> list[str]:
        """Return the report's notes on the folds and seeds.

        Args:
            runs: The comparison's runs.
        """
        notes = [self.no_folds_reason] * bool(self.no_folds_reason)
        if self.folds:
            notes.append(
                f"Subjects are few, so each is tested once, in {len(self.folds)} folds. Methods "
                "are fitted and tuned anew in each, from another seed. The settings shown are the "
                "first fold's."
            )
        if trained_labels := dict.fromkeys(
            run.label for run in runs if needs_training(run.candidate)
        ):
            seed_note = (
                f"Scores of {', '.join(trained_labels)} are means over {self.seed_count} seeds."
            )
            notes += [seed_note] * (self.seed_count > 1)
        return notes


def needs_training(candidate: Candidate) -> bool:
    """Return whether a candidate is a plan whose method learns from training data.

    Args:
        candidate: The candidate to test.
    """
    return isinstance(candidate, TrainingPlan) and candidate.method.needs_data(
        candidate.method.settings
    )


def _get_seen_digests(candidate: Candidate) -> set[str]:
    return (
        set()
        if isinstance(candidate, ExternalCandidate)
        else set(candidate.method.provenance.slice_hashes)
    )
