"""The `data` section of the configuration."""

from dataclasses import dataclass, field
from pathlib import Path

from ddl_torch._utils.settings import require_pattern, require_positive
from ddl_torch.errors import InputError
from ddl_torch.preprocessing.intensity_window import Units


@dataclass(frozen=True)
class DataSettings:
    """Where scans are read from, and how they are split and augmented.

    `configs/data/default.yaml` documents each field.
    """

    path: str | list[str] | None = None
    test_path: str | list[str] | None = None
    units: Units = "auto"
    studio_luma: bool = False
    cbct_pattern: str | None = None
    axes: str | list[str] | None = None
    key: str | None = None
    oversampling: float | list[float] | None = None

    subject_pattern: str | None = None
    validation: list[str | int] = field(default_factory=list)
    test: list[str | int] = field(default_factory=list)
    split_file: str | None = None
    held_out_share: float = 0.2
    validation_slices: int = 12
    test_slices_per_subject: int | None = 8

    crop: int | None = None
    flips: bool = True
    shrink: float = 0.0
    rotation_deg: float = 0.0
    zoom: float = 0.0
    gain: float = 0.0
    gamma: float = 0.0

    fit_megapixels: float = 3.0
    workers: int = 0

    def __post_init__(self) -> None:
        require_positive(self, "validation_slices", "test_slices_per_subject", "fit_megapixels")
        require_positive(self, "held_out_share")
        if self.workers < 0:
            raise InputError(f"data.workers={self.workers} must be at least 0.")
        if self.crop is not None and self.crop < 16:
            raise InputError(f"data.crop={self.crop} must be at least 16, or null.")
        if self.path in ("", []) or self.test_path in ("", []):
            raise InputError("data.path or data.test_path is empty; name a file or a directory.")
        if self.held_out_share >= 0.5:
            raise InputError(f"held_out_share={self.held_out_share} leaves nothing to train on.")
        for name in ("subject_pattern", "cbct_pattern"):
            require_pattern(name, getattr(self, name))


def parse_paths(value: str | list[str] | None) -> list[Path]:
    """Convert a path setting to a list of paths, with `~` expanded.

    Args:
        value: One path, a list of paths, or None for an empty list.
    """
    names = [value] if isinstance(value, str) else value or []
    return [Path(name).expanduser() for name in names]
