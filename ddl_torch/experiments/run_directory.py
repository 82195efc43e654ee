"""A run's output directory, which records its settings and keeps names and paths in `private/`."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ddl_torch._utils.console import print_message, print_status
from ddl_torch.data import Split
from ddl_torch.data.simulation import describe_simulation
from ddl_torch.errors import InputError
from ddl_torch.evaluation.report.tables import write_csv
from ddl_torch.evaluation.report.writing import list_report_files
from ddl_torch.experiments.private_directory import (
    IDENTITY_FILE,
    create_private_directory,
    lock_run,
    remove_partials,
    require_no_foreign_files,
)
from ddl_torch.experiments.storage_errors import report_storage_errors
from ddl_torch.io import write_atomically
from ddl_torch.io.files.output_guard import Output, guard_outputs
from ddl_torch.io.files.permissions import restrict_permissions
from ddl_torch.training import ScanDataModule

# The split's fingerprint replaces these in a run's identity, so a run resumes after its data move.
_SPLIT_SETTINGS = (
    *("path", "test_path", "subject_pattern", "cbct_pattern"),
    *("validation", "test", "split_file", "workers"),
)
_MAX_PRINTED_NAMES = 8


def get_data_identity(data: ScanDataModule) -> dict[str, Any]:
    """Return every setting that determines the measurements, without subject names or paths.

    Args:
        data: The run's data module.

    Returns:
        The `task`, `data` and `seed` entries of the run's `identity.json`.
    """
    settings = {k: v for k, v in asdict(data.settings).items() if k not in _SPLIT_SETTINGS}
    return {
        "task": {"name": data.task.name} | asdict(data.task),
        "data": settings | {"split": data.split.compute_fingerprint()[:16]},
        "seed": data.seed,
    }


@dataclass(frozen=True)
class RunDirectory:
    """The output directories of a run, or of one method within a comparison.

    Attributes:
        public: Holds the model and the report, which contain no subject names or paths.
        private: Holds the identity, the config, the subject list and the state to resume from.
    """

    public: Path
    private: Path

    @classmethod
    def from_path(cls, path: Path) -> RunDirectory:
        """Return the directories of a top-level run.

        Args:
            path: The output directory, as given by `out=`.
        """
        return cls(path, path / "private")

    def get_method_directory(self, subdirectory: str) -> RunDirectory:
        """Return the directories of one method within this run.

        Args:
            subdirectory: The path below `methods/`, such as `tv` or `tv/seed-2`.
        """
        return RunDirectory(
            self.public / "methods" / subdirectory, self.private / "methods" / subdirectory
        )

    def guard_inputs(self, inputs: Iterable[Path]) -> None:
        """Check that the run overwrites none of its inputs.

        Args:
            inputs: The files and directories that the run reads.

        Raises:
            InputError: If an output would replace one of `inputs`.
        """
        inputs = list(inputs)
        guard_outputs([Output(self.public)], inputs)
        outputs = [self.private / name for name in (IDENTITY_FILE, "config.yaml", "subjects.csv")]
        outputs += [self.public / "model.ckpt", *list_report_files(self.public)]
        # A run may lie in an input directory, as with data.path=., and must resume there.
        guard_outputs(map(Output, outputs), [path for path in inputs if path.is_file()])

    def require_unused_or_matching(self, identity: Mapping[str, Any]) -> None:
        """Check that the directory is unused, or holds an earlier start of the same run.

        Args:
            identity: The nested settings that a resumed run must match.

        Raises:
            InputError: If the stored identity differs, or the directory holds foreign files.
        """
        directory, identity_path = self.public, self.private / IDENTITY_FILE
        if self.private.parent == self.public:  # a method's private directory lies in the run's
            require_no_foreign_files(self.private)
        if identity_path.exists():
            current = _flatten_keys(identity)
            stored = _flatten_keys(_read_identity(identity_path))
            for key in sorted(stored | current, key=lambda key: (key != "folds", key)):
                if stored.get(key) != current.get(key):
                    raise InputError(
                        f"{directory} holds a run with {key}={stored.get(key)}, not "
                        f"{current.get(key)}; choose another out={self._format_deletion_hint()}."
                    )
        elif directory.is_file() or (
            directory.exists() and not all(map(self._owns_path, directory.iterdir()))
        ):
            raise InputError(
                f"{directory} exists and is not this run's folder; choose another out=."
            )

    def _owns_path(self, child: Path) -> bool:
        """Return whether `child` is part of this run, as is a seed that another job began first."""
        return child == self.private or (self.private / child.name).is_dir()

    def _format_deletion_hint(self) -> str:
        is_method_directory = self.private.parent != self.public
        return f", or delete it and {self.private} to redo this method alone" * is_method_directory

    def record_identity(self, identity: Mapping[str, Any]) -> None:
        """Write `identity.json`, after `require_unused_or_matching` has passed.

        Args:
            identity: The nested settings that a resumed run must match.
        """
        self.require_unused_or_matching(identity)
        with write_atomically(self.private / IDENTITY_FILE) as temporary:
            temporary.write_text(json.dumps(identity, indent=1))

    @contextmanager
    def open(
        self,
        data: ScanDataModule,
        identity: Mapping[str, Any],
        config_yaml: str,
        folds: Sequence[Split] = (),
    ) -> Iterator[None]:
        """Lock the directory, record the run's identity, config and subjects, and print the split.

        Args:
            data: The run's data module.
            identity: The nested settings that a resumed run must match.
            config_yaml: The contents of `private/config.yaml`.
            folds: The cross-validation splits, or none for the single split of `data`.
        """
        data.select_validation_slices()[0].measure()  # fails before anything is written
        self.require_unused_or_matching(identity)
        is_new = not self.public.exists()
        create_private_directory(self.private)
        if is_new:  # reports and TensorBoard show anatomy
            restrict_permissions(self.public, data.split.list_source_paths())
        with report_storage_errors(self.public), lock_run(self.private):
            self.record_identity(identity)
            remove_partials(self.public)
            with write_atomically(self.private / "config.yaml") as temporary:
                temporary.write_text(config_yaml, encoding="utf-8", errors="backslashreplace")
            self._record_split(data, folds)
            print_data_messages(data)
            yield

    def _record_split(self, data: ScanDataModule, folds: Sequence[Split]) -> None:
        rows = []
        if folds:
            print_status(
                f"cross-validation in {len(folds)} folds (folds=1 tests one alone); the first:"
            )
        for subset, subjects in (folds[0] if folds else data.split).get_sets().items():
            names = ", ".join(subject.name for subject in subjects[:_MAX_PRINTED_NAMES])
            ellipsis = ", ..." * (len(subjects) > _MAX_PRINTED_NAMES)
            print_status(f"{subset} ({len(subjects)}): {names}{ellipsis}")
            for subject in subjects:
                row = {"pseudonym": subject.pseudonym, "set": subset, "subject": subject.name}
                for number, fold in enumerate(folds, start=1):
                    row[f"fold_{number}"] = fold.get_set_name(subject)
                rows += [row | {"path": str(path)} for path in subject.paths] or [row]
        write_csv(self.private / "subjects.csv", rows)


def print_data_messages(data: ScanDataModule) -> None:
    """Print how the inputs are simulated, then the notes and file warnings of the split.

    Args:
        data: The run's data module.
    """
    split = data.split
    for message in describe_simulation(data.task, split), *split.remarks, *split.file_warnings:
        print_message(message)


def _read_identity(path: Path) -> dict[str, Any]:
    try:
        identity = json.loads(path.read_text())
    except ValueError:
        identity = None
    if not isinstance(identity, dict):
        raise InputError(f"{path} is not the record of a ddl run; choose another out=.")
    return identity


def _flatten_keys(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        is_nested = isinstance(value, Mapping)
        flat |= _flatten_keys(value, f"{prefix}{key}.") if is_nested else {prefix + key: value}
    return flat
