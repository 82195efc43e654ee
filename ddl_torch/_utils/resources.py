"""The paths of the shipped configs and checkpoints."""

from pathlib import Path

_PACKAGE_DIRECTORY = Path(__file__).resolve().parents[1]
# A wheel has both directories inside the package; a checkout has them beside it.
_RESOURCE_ROOT = (
    _PACKAGE_DIRECTORY / "_shipped"
    if (_PACKAGE_DIRECTORY / "_shipped").is_dir()
    else _PACKAGE_DIRECTORY.parent
)

CONFIG_DIRECTORY = _RESOURCE_ROOT / "configs"
CHECKPOINT_DIRECTORY = _RESOURCE_ROOT / "checkpoints"


def list_shipped_checkpoints() -> dict[str, Path]:
    """Return the path of each shipped checkpoint by its name, in sorted order."""
    return {path.stem: path for path in sorted(CHECKPOINT_DIRECTORY.glob("*.ckpt"))}


def list_config_names(group: str) -> list[str]:
    """Return the sorted names of the shipped configs in a group.

    Args:
        group: A subdirectory of `configs/`, such as "method".
    """
    return sorted(path.stem for path in (CONFIG_DIRECTORY / group).glob("*.yaml"))
