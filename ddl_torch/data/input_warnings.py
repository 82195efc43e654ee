"""Warnings about the files under `data.path`, above all those that are not clean references."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from ddl_torch.data.noisy_copies import find_noisy_copies
from ddl_torch.data.slice_store import Slice
from ddl_torch.io import Scan
from ddl_torch.io.files.opening import get_suffix
from ddl_torch.messages import WarningMessage
from ddl_torch.preprocessing.subject_identification import compile_word_pattern

_MEASUREMENT_SUFFIXES = (
    *(".npy", ".npz", ".mat", ".h5", ".hdf5", ".hdf", ".nxs"),
    *(".mrd", ".cfl", ".dat"),
)
_DEGRADED_NAME_PATTERN = compile_word_pattern(
    r"(?:low|quarter|half|reduced)[-_ ]?dose|quarter[-_ ]\d+mm|ldct|noisy|blurred|degraded"
    r"|undersampled|low[-_ ]?res(?:olution)?|lr[-_ ](?:bicubic|x\d)|sino(?:grams?)?|projections"
)
_SKIPPED_WARNING = (
    "measured data, or files in the formats of sinograms and k-space, are skipped, and the inputs "
    "are simulated from the images instead; ddl infer reconstructs measured data"
)
_REFERENCE_ADVICE = (
    "is taken as a clean reference, not as the input of a pair; keep only the clean scans in "
    "data.path"
)
_DEGRADED_NAME_WARNING = (
    f"a scan whose name suggests a degraded image or a sinogram {_REFERENCE_ADVICE}"
)
_NOISY_COPY_WARNING = (
    f"a noisier copy of another scan, such as low dose beside full dose, {_REFERENCE_ADVICE}"
)


class InputWarnings:
    """Collects warnings while the scans of a run are read."""

    def __init__(self) -> None:
        self._skipped_paths: list[Path] = []
        self._degraded_name_paths: list[Path] = []
        self._middle_slices: list[tuple[Path, Slice]] = []
        self._paths_by_note: dict[str, list[Path]] = defaultdict(list)

    def add_skipped(self, paths: Iterable[Path]) -> None:
        """Record files that were not read as images. A skipped `.npy` file may hold k-space.

        Args:
            paths: The skipped files. Only those in a format of measured data are recorded.
        """
        self._skipped_paths += [path for path in paths if get_suffix(path) in _MEASUREMENT_SUFFIXES]

    def add_notes(self, scan: Scan) -> None:
        """Record the warnings of a scan's reader.

        Args:
            scan: The scan whose `notes` hold the warnings.
        """
        for note in scan.notes:
            if isinstance(note, WarningMessage):
                self._paths_by_note[note].append(scan.path)

    def add_reference(self, scan: Scan, root: Path, slices: list[Slice]) -> None:
        """Record a scan that is used as a clean reference.

        Args:
            scan: The scan.
            root: The data path under which it was found.
            slices: Its stored slices.
        """
        self.add_notes(scan)
        names = [
            *scan.path.parts[max(len(root.parts) - 1, 0) :],
            *(f.label for f in scan.frames[:1]),
        ]
        if any(map(_DEGRADED_NAME_PATTERN.search, names)):
            self._degraded_name_paths.append(scan.path)
        if slices:
            middle = min(
                slices, key=lambda slice_record: abs(slice_record.index - scan.shape[0] // 2)
            )
            self._middle_slices.append((scan.path, middle))

    def build_messages(self) -> tuple[list[str], list[WarningMessage]]:
        """Return warnings with counts for the report, and warnings with paths for the terminal."""
        indices = find_noisy_copies([slice_record for _, slice_record in self._middle_slices])
        copies = [self._middle_slices[index][0] for index in indices]
        degraded_name_paths = sorted(set(self._degraded_name_paths) - set(copies))
        paths_by_warning = {
            _SKIPPED_WARNING: self._skipped_paths,
            _NOISY_COPY_WARNING: copies,
            _DEGRADED_NAME_WARNING: degraded_name_paths,
        }
        summaries: list[str] = [
            WarningMessage(f"{text[0].upper()}{text[1:]} ({len(paths)} found).")
            for text, paths in paths_by_warning.items()
            if paths
        ]
        # A reader's note may quote a file name or a header, so the report only counts them.
        if count := len({path for paths in self._paths_by_note.values() for path in paths}):
            summaries.append(
                WarningMessage(f"Scans with warnings that ddl inspect shows: {count}.")
            )
        file_warnings = [
            WarningMessage(f"{paths[0]}{f' and {len(paths) - 1} more' * (len(paths) > 1)}: {text}")
            for text, paths in (paths_by_warning | self._paths_by_note).items()
            if paths
        ]
        return summaries, file_warnings
