"""The settings of the unrolled loop."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from ddl_torch._utils.settings import require_positive
from ddl_torch.errors import InputError

_OVERRIDABLE_FIELDS = "rounds", "first_level", "last_level", "prior_weight"


@dataclass(frozen=True)
class UnrolledSettings:
    """The settings of the loop. Training refines the levels and λ of each round.

    Attributes:
        start: TV (`start_steps` iterations at `start_weight`), the task's direct image, Aᴴy, or
            for CT `start_steps` passes of SART-TV or ART-TV.
        rounds: The number of iterations.
        admm: Whether to keep ADMM's dual variable between iterations.
        first_level, last_level: The prior's sigma falls geometrically between these multiples of
            the measurement's effective sigma.
        prior_weight: λ of the data step at a multiple of 1, against an operator of norm 1.
        cg_steps: The iterations or passes of the data step; 0 leaves it out.
        data_step: CG, or for CT passes of SART-TV or ART-TV from the prior's output.
        adaptive: Whether training learns how the levels and λ follow the sampling and the noise.
        guided: Whether the prior reads the guide and its translation, aligned to the first iterate.
        first_error: A floor for the first sigma, as a fraction of the image's range.
        spin: Whether each iteration applies the prior under a different flip and shift.
        averaged: The number of last iterates whose mean is the result. All use `last_level`.
        margin: The unmeasured samples around the k-space of a small MRI matrix.
        faithful_to: The acceleration up to which MRI's acquired samples are restored, noise
            included. Above it, the fraction falls with the square of the acceleration.
    """

    start: Literal["tv", "direct", "adjoint", "sart_tv", "art_tv"] = "direct"
    start_steps: int = 40
    start_weight: float | None = None
    rounds: int = 1
    admm: bool = False
    first_level: float = 1.0
    last_level: float = 1.0
    prior_weight: float = 0.05
    cg_steps: int = 5
    data_step: Literal["cg", "sart_tv", "art_tv"] = "cg"
    adaptive: bool = False
    guided: bool = False
    first_error: float | None = None
    spin: bool = False
    averaged: int = 1
    margin: int = 0
    faithful_to: float | None = None

    def __post_init__(self) -> None:
        require_positive(self, "start_steps", "rounds", "prior_weight")
        require_positive(self, "start_weight", "first_level", "last_level")
        require_positive(self, "first_error", "averaged", "faithful_to")
        for name in ("cg_steps", "margin"):
            if getattr(self, name) < 0:
                raise InputError(f"{name}={getattr(self, name)} must not be negative.")
        if self.admm and not self.cg_steps:
            raise InputError("admm=true needs a data step; raise cg_steps above 0.")


@dataclass(frozen=True, kw_only=True)
class LoopOverrides:
    """Fields of `UnrolledSettings` for a method without a task. None takes the family's default."""

    rounds: int | None = None
    first_level: float | None = None
    last_level: float | None = None
    prior_weight: float | None = None

    def __post_init__(self) -> None:
        require_positive(self, *_OVERRIDABLE_FIELDS)

    def build_loop_settings(self, defaults: Mapping[str, Any]) -> UnrolledSettings:
        """Combine the fields that are not None with a family's defaults.

        Args:
            defaults: Values for fields of `UnrolledSettings`.
        """
        overrides = {
            key: value for key in _OVERRIDABLE_FIELDS if (value := getattr(self, key)) is not None
        }
        return UnrolledSettings(**{**defaults, **overrides})
