"""Cross-validation: splits in which every subject is tested once."""

from dataclasses import replace

from ddl_torch.data.split import Split, require_disjoint_slices
from ddl_torch.errors import InputError


def create_folds(split: Split, fold_count: int) -> list[Split]:
    """Create cross-validation splits, which test every subject once.

    Args:
        split: A random split. Each fold's validation set has the size of its validation set.
        fold_count: The number of folds.

    Returns:
        One split for each fold.

    Raises:
        InputError: A fold has under 2 subjects outside its test set, or its sets share a slice.
    """
    subjects = split.train + split.validation + split.test
    folds, subject_count = [], len(subjects)
    for fold in range(fold_count):
        start, end = (
            subject_count - subject_count * part // fold_count for part in (fold + 1, fold)
        )
        remaining = subjects[end:] + subjects[:start]
        if len(remaining) < 2:
            raise InputError(f"folds={fold_count} leaves no subject to tune on; take more folds.")
        train_count = max(1, len(remaining) - len(split.validation))
        folds.append(
            replace(
                split,
                train=remaining[:train_count],
                validation=remaining[train_count:],
                test=subjects[start:end],
            )
        )
        require_disjoint_slices(folds[-1])
    return folds
