"""Classical, dictionary and learned reconstruction for CT, MRI and super-resolution."""

from __future__ import annotations  # `inspect.signature` must not evaluate the deferred names

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from os import PathLike

    from ddl_torch.inference.reconstruct import reconstruct
    from ddl_torch.methods import Method

__all__ = ["load", "reconstruct"]
__version__ = "0.1.0"


def load(model: str | PathLike[str], **settings: Any) -> Method:
    """Load a method that is ready to apply.

    Args:
        model: A checkpoint file, a run directory, the name of a shipped checkpoint, or the name
            of a method that needs no training. `ddl list` shows the names.
        **settings: Values that override its settings.

    Returns:
        A module from a measurement to its images, on the CPU and in evaluation mode.

    Example:
        >>> import ddl_torch
        >>> ddl_torch.load("tv", weight=0.1)
        TotalVariation(weight=0.1)
        >>> ddl_torch.load("mri-modl").task.name
        'mri'
    """
    from ddl_torch.methods import load_model  # deferred: `ddl --help` imports no torch

    return load_model(model, **settings)


if not TYPE_CHECKING:  # or type checkers would accept any attribute

    def __getattr__(name: str) -> Any:
        """Import `reconstruct`, and with it torch, on first use."""
        if name != "reconstruct":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from ddl_torch.inference.reconstruct import reconstruct

        return reconstruct


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
