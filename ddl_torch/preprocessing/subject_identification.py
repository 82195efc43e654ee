"""Group scans by subject, and detect masks and label maps."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from ddl_torch._utils.settings import require_pattern
from ddl_torch.errors import InputError
from ddl_torch.io import Scan
from ddl_torch.preprocessing.label_values import classify_values
from ddl_torch.preprocessing.slice_series import find_slice_series

_WORD_START, _WORD_END = r"(?<![^\W_])", r"(?![^\W_])"  # An underscore separates words too.
# Words that name a kind of image, a visit or a position in a series, and never a subject.
_GENERIC_WORD = re.compile(
    rf"{_WORD_START}(?:t[12]w?|t1ce|pdw?|flair|dwi|adc|(?:cb)?ct|mri?|[23]d|dicom|anat|images|imaging"
    r"|scans|data|nifti|pre|post|baseline|follow[-_ ]?up|axial|coronal|sagittal|native|contrast"
    r"|(?:ses|session|run|acq|echo|visit|series|se|slice|sl|z|frame)[-_ ]?\d+"
    rf"|(?:scan|image|img|slice|volume|vol)$){_WORD_END}",
    re.IGNORECASE,
)
_FILE_SUFFIX = re.compile(
    r"\.(nii\.gz|nii|np[yz]|png|jpe?g|bmp|tiff?|dcm|zip|cfl|mat|h5|hdf5?|mrd|dat)$", re.IGNORECASE
)
_IMAGE_NUMBER = re.compile(r"(i|im|img|image)?[-_ ]?[\d_.-]+", re.IGNORECASE)
_YEAR_PATTERN = re.compile(r"(19|20)\d\d")


def compile_word_pattern(pattern: str) -> re.Pattern[str]:
    """Compile a case-insensitive pattern that matches only entire words.

    Args:
        pattern: A regular expression. An underscore counts as a word boundary.
    """
    return re.compile(rf"{_WORD_START}(?:{pattern}){_WORD_END}", re.IGNORECASE)


_ANNOTATION = "seg|segmentations?|masks?|labels?(tr|ts)?|aseg|aparc|atlas"
# The first or last word of a name, apart from a label number: `p1_seg`, but not `VS-SEG-001`.
_ANNOTATION_NAME = re.compile(
    rf"^(?:{_ANNOTATION}){_WORD_END}|{_WORD_START}(?:{_ANNOTATION})(?:[-_ ]?\d\d?)?$", re.IGNORECASE
)
_ANNOTATION_MODALITIES = ("SEG", "RTSTRUCT")

ScanWithRoot = tuple[Scan, Path]  # a scan, and the path under which it was found


def is_annotation(scan: Scan, root: Path) -> bool:
    """Return whether a scan is a mask or a label map.

    Its modality and its pixel values decide. A name counts only for values that fit both a label
    map and a drawn phantom, and never for a file that the user gave as `root`.

    Args:
        scan: The scan to classify.
        root: The data path under which it was found.
    """
    if scan.modality in _ANNOTATION_MODALITIES:
        return True
    if scan.path == root:
        return False
    *directories, name = _get_relative_parts(scan, root)
    is_named = bool(_ANNOTATION_NAME.search(_FILE_SUFFIX.sub("", name))) or any(
        re.fullmatch(_ANNOTATION, directory, re.IGNORECASE) for directory in directories
    )
    if scan.modality not in (None, "OT"):  # some tools save a mask with the header of its scan
        return classify_values(scan, max_value=255 if is_named else 1) == "labels"
    kind = classify_values(scan, quick=not is_named)
    return kind == "labels" or (kind == "ambiguous" and is_named)


def infer_subject_names(scans: Sequence[ScanWithRoot], pattern: str | None = None) -> list[str]:
    """Infer the subject of each scan. Ambiguous scans share a subject, which cannot leak.

    Args:
        scans: Each scan with the data path under which it was found.
        pattern: A regular expression. Its first group, or else its match, in the relative path is
            the name. By default patient IDs and paths decide.

    Returns:
        One name for each scan.

    Raises:
        InputError: `pattern` does not match a path, or the layout is ambiguous without one.
    """
    if pattern is not None:
        require_pattern("subject_pattern", pattern)
        return [_match_subject_pattern(pattern, scan, root) for scan, root in scans]
    names = _merge_by_first_number(_infer_names_from_paths(scans))
    for series in find_slice_series([scan for scan, _ in scans]):
        if len({names[index] for index in series}) == len(series):  # one subject per slice
            scan, root = scans[series[0]]
            directory = (
                "/".join(_get_identifying_parts(scan, root)[:-1]) or scan.path.parent.resolve().name
            )
            for index in series:
                names[index] = directory

    # A DICOM patient ID defines the subject. The path only supplies a more readable name.
    patients_by_name = defaultdict(set)
    for (scan, _), name in zip(scans, names, strict=True):
        if scan.patient:
            patients_by_name[name].add(scan.patient)
    name_by_patient: dict[str, str] = {}
    return [
        name_by_patient.setdefault(
            scan.patient, name if len(patients_by_name[name]) == 1 else scan.patient
        )
        if scan.patient
        else name
        for (scan, _), name in zip(scans, names, strict=True)
    ]


def _get_relative_parts(scan: Scan, root: Path) -> tuple[str, ...]:
    path, base = scan.path, root.parent if root.is_file() else root
    if scan.patient:  # A zip file's name is more informative than the directories inside it.
        path = next((parent for parent in path.parents if parent.suffix.lower() == ".zip"), path)
    return path.relative_to(base).parts if path.is_relative_to(base) else (path.name,)


def _match_subject_pattern(pattern: str, scan: Scan, root: Path) -> str:
    relative = "/".join(_get_relative_parts(scan, root))
    if (match := re.search(pattern, relative)) is None:
        raise InputError(f"{scan.path}: subject_pattern '{pattern}' does not match '{relative}'.")
    return match.group(1 if match.re.groups else 0)


def _get_identifying_parts(scan: Scan, root: Path) -> tuple[str, ...]:
    *directories, stem = _get_relative_parts(scan, root) or ("",)
    parts = [
        *(directory for directory in directories if not _YEAR_PATTERN.fullmatch(directory)),
        _FILE_SUFFIX.sub("", stem),
    ]
    words = (_GENERIC_WORD.sub("", part).strip("-_ .") for part in parts)
    return tuple(filter(None, words)) or (root.resolve().name,)


def _infer_names_from_paths(scans: Sequence[ScanWithRoot]) -> list[str]:
    """Use the outermost numbered directory, else the file name if it identifies a subject."""
    paths = [_get_identifying_parts(*scan_with_root) for scan_with_root in scans]
    directories_by_stem, stems_by_directory = defaultdict(set), defaultdict(set)
    for *directories, stem in paths:
        if directories and not _has_digit(stem):
            directories_by_stem[stem].add(tuple(directories))
            stems_by_directory[tuple(directories)].add(stem)

    names = []
    for (scan, _), (*directories, stem) in zip(scans, paths, strict=True):
        if numbered_directory := next(filter(_has_digit, directories), None):
            names.append(numbered_directory)
        elif len(directories_by_stem[stem]) > 1 and not scan.patient:
            raise InputError(
                f"{scan.path}: '{stem}' recurs in several directories, so either may name the "
                "subject; select one with data.subject_pattern, such as '^([^/]+)/' for the top "
                "directory."
            )
        elif directories and (
            stems_by_directory[tuple(directories)] > {stem} or _IMAGE_NUMBER.fullmatch(stem)
        ):
            names.append(directories[-1])
        else:
            names.append(stem)
    return names


def _merge_by_first_number(names: list[str]) -> list[str]:
    """Shorten `p01_left` and `p01_right` to `p01`. A name with a unique prefix is kept."""
    keys = [match[0] if (match := re.match(rf".*?\d{_WORD_END}", name)) else name for name in names]
    groups = defaultdict(set)
    for key, name in zip(keys, names, strict=True):
        groups[key].add(name)
    return [key if len(groups[key]) > 1 else name for key, name in zip(keys, names, strict=True)]


def _has_digit(text: str) -> bool:
    return any(character.isdigit() for character in text)
