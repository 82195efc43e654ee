"""Split subjects into training, validation and test sets with no common subject or slice."""

import hashlib
from dataclasses import dataclass, field, replace
from itertools import combinations
from pathlib import Path

from ddl_torch._utils.settings import create_unknown_name_error
from ddl_torch.data.loading import read_subjects
from ddl_torch.data.phantoms import generate_phantom_subjects
from ddl_torch.data.settings import DataSettings
from ddl_torch.data.slice_store import SliceStore, Subject
from ddl_torch.data.split_file import read_split_file
from ddl_torch.errors import InputError
from ddl_torch.messages import WarningMessage
from ddl_torch.tasks import Task
from ddl_torch.tasks.mri.self_supervision import HELD_OUT_FRACTION


@dataclass
class Split:
    """The training, validation and test subjects of a run.

    Attributes:
        train: The training subjects.
        validation: The validation subjects.
        test: The test subjects.
        remarks: Notes and warnings for the report. They contain no names or paths.
        is_random: Whether entire subjects were assigned at random, which permits cross-validation.
        file_warnings: Warnings for the terminal only, since they contain paths.
    """

    train: list[Subject]
    validation: list[Subject]
    test: list[Subject]
    remarks: list[str]
    is_random: bool = False
    file_warnings: list[WarningMessage] = field(default_factory=list)

    def get_sets(self) -> dict[str, list[Subject]]:
        """Return the subjects under the keys `train`, `validation` and `test`."""
        return {"train": self.train, "validation": self.validation, "test": self.test}

    def list_subjects(self) -> list[Subject]:
        """Return the test, validation and training subjects, in that order."""
        return self.test + self.validation + self.train

    def list_source_paths(self) -> set[Path]:
        """Return the files that the subjects were read from, and the directories that hold them."""
        files = {file for subject in self.list_subjects() for file in subject.files}
        return files | {file.parent for file in files}

    def get_set_name(self, subject: Subject) -> str:
        """Return `train`, `validation` or `test`, whichever contains a subject.

        Args:
            subject: A subject of this split. It is compared by identity.
        """
        return next(
            name for name, part in self.get_sets().items() if any(s is subject for s in part)
        )

    def lacks_reference(self) -> bool:
        """Return whether the training and validation scans are undersampled k-space."""
        return self.train[0].slices[0].kind == "undersampled"

    def compute_fingerprint(self) -> str:
        """Return a SHA-256 hash of the digests and origins of the slices in each set."""
        parts = [
            [
                [slice_record.digest + slice_record.origin for slice_record in subject.slices]
                for subject in part
            ]
            for part in self.get_sets().values()
        ]
        return hashlib.sha256(repr(parts).encode()).hexdigest()


def list_digests(subjects: list[Subject]) -> list[str]:
    """Return the digest of every slice.

    Args:
        subjects: The subjects whose slices are listed, in order.
    """
    return [slice_record.digest for subject in subjects for slice_record in subject.slices]


def load_split(settings: DataSettings, task: Task, seed: int) -> Split:
    """Read the scans and split them by subject. Without `data.path`, use phantoms.

    Args:
        settings: The paths, and any subjects that are assigned to a set by name.
        task: The task, which selects the modality and any guides.
        seed: The seed of the random assignment and of virtual CBCT simulation.

    Returns:
        Three non-empty sets. With too few subjects, slices are held out and a warning is added.

    Raises:
        InputError: A subject is unknown, sets overlap, or no data remain for training.
    """
    store = SliceStore()
    validation_names, test_names = _get_configured_names(settings)
    subjects, external_subjects, remarks, file_warnings = read_subjects(settings, task, store, seed)
    if settings.path is None:
        subjects = generate_phantom_subjects(store, task, seed)
        remarks.append("No data.path was given: generated phantoms stand in for scans.")
    # Sort by content, so that pseudonyms and the split neither reveal nor depend on names.
    for group in (subjects, external_subjects):
        group.sort(key=lambda s: hashlib.sha256(f"{seed}{s.slices[0].digest}".encode()).digest())
    for subject_number, subject in enumerate(subjects + external_subjects, start=1):
        subject.pseudonym = f"S{subject_number:02d}"

    if settings.split_file:  # A run's split file also lists the subjects of test_path.
        test_names = [
            name for name in test_names if name not in {s.name for s in external_subjects}
        ]
    test = external_subjects + _select_by_name(subjects, test_names)
    split = Split(
        [], _select_by_name(subjects, validation_names), test, remarks, file_warnings=file_warnings
    )
    split.is_random = len(subjects) >= 3 and not (test or split.validation)
    _require_disjoint_subjects(external_subjects, subjects, "data.test_path and data.path")
    _require_disjoint_subjects(split.validation, split.test, "the validation and test sets")
    held_out_names = {subject.name for subject in split.validation + split.test}
    split.train = [subject for subject in subjects if subject.name not in held_out_names]
    if not split.train:
        raise InputError("data.validation and data.test leave no subject to train on.")
    if any(
        group and group[0].slices[0].kind == "undersampled"
        for group in (subjects, external_subjects)
    ):
        remarks.append(
            "Undersampled files have no reference. Their scores are those of the data residual, "
            f"||Ax - y|| / ||y||, on {HELD_OUT_FRACTION:.0%} of their outer samples, which no "
            "method is "
            "given. It includes noise, and so never reaches zero."
        )
    if split.lacks_reference() and len(list_digests(subjects)) < 3:
        remarks.append(
            WarningMessage("Too few slices to split: the same held-out samples validate and test.")
        )
        return replace(split, validation=split.validation or subjects, test=test or subjects)
    held_out_count = max(1, round(settings.held_out_share * len(subjects)))
    for name, part in (("test", split.test), ("validation", split.validation)):
        if not part:
            part += _hold_out(split, name, held_out_count, settings.held_out_share)
    require_disjoint_slices(split)
    return split


def _get_configured_names(settings: DataSettings) -> tuple[list[str | int], list[str | int]]:
    """Return the configured names of the validation subjects and of the test subjects."""
    if settings.split_file is None:
        return settings.validation, settings.test
    path = Path(settings.split_file).expanduser()
    if settings.validation or settings.test:
        raise InputError(f"{path} gives the split; leave out data.validation and data.test.")
    sets = read_split_file(path)
    return sets["validation"], sets["test"]


def _select_by_name(subjects: list[Subject], names: list[str | int]) -> list[Subject]:
    by_name = {subject.name: subject for subject in subjects}
    for name in map(str, names):
        if name not in by_name:
            raise create_unknown_name_error("subject", name, by_name)
    return [by_name[name] for name in dict.fromkeys(map(str, names))]


def _hold_out(split: Split, set_name: str, held_out_count: int, fraction: float) -> list[Subject]:
    """Move subjects out of the training set, or a range of slices if only one remains."""
    if len(split.train) > 1:
        held_out_count = min(held_out_count, len(split.train) - 1)
        split.train, held_out = split.train[:-held_out_count], split.train[-held_out_count:]
        return held_out
    (subject,) = split.train
    # The volumes of a scan show the same anatomy, so a position is held out in all of them.
    keys = [(slice_record.scan, slice_record.index_in_volume) for slice_record in subject.slices]
    if len(set(keys)) < 3:
        keys = [(slice_record.scan, slice_record.index) for slice_record in subject.slices]
    positions = sorted(set(keys))
    held_out_count = max(1, round(fraction * len(positions)))
    if held_out_count >= len(positions):
        raise InputError(
            f"{subject.paths[0]}: too few slices to set any aside for {set_name}; "
            "give at least three subjects, or three slices."
        )
    split.remarks.append(
        WarningMessage(
            f"Too few subjects to split: the {set_name} set is a run of {held_out_count} slices "
            "of the training subject, so its scores are optimistic for methods that learn."
        )
    )
    keyed_slices = list(zip(keys, subject.slices, strict=True))
    split.train = [
        replace(subject, slices=[p for key, p in keyed_slices if key < positions[-held_out_count]])
    ]
    return [
        replace(subject, slices=[p for key, p in keyed_slices if key >= positions[-held_out_count]])
    ]


def _require_disjoint_subjects(
    first: list[Subject], second: list[Subject], set_description: str
) -> None:
    if shared := {subject.name for subject in first} & {subject.name for subject in second}:
        raise InputError(f"Subject {min(shared)} is in both {set_description}.")


def require_disjoint_slices(split: Split) -> None:
    """Check that no slice digest occurs in two sets.

    Args:
        split: The split to check.

    Raises:
        InputError: Two sets contain an identical slice.
    """
    for (name, first), (other_name, second) in combinations(split.get_sets().items(), 2):
        subject_by_digest = {
            slice_record.digest: subject for subject in first for slice_record in subject.slices
        }
        for subject in second:
            for slice_record in subject.slices:
                if slice_record.digest in subject_by_digest:
                    raise InputError(
                        f"{subject.paths[slice_record.scan]}: this {other_name} scan repeats "
                        f"pixels of the {name} subject "
                        f"{subject_by_digest[slice_record.digest].name}; remove the copy."
                    )
