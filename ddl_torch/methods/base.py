"""The interface that every reconstruction method shares."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy, deepcopy
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Self

from torch import Tensor, nn

from ddl_torch._utils.settings import build_settings
from ddl_torch.errors import InputError
from ddl_torch.methods.defaults import get_default_settings, get_task_defaults
from ddl_torch.tasks import FAMILY_NAMES, Example, Measurement, Task

_MAX_REPR_SETTINGS = 3


@dataclass(frozen=True)
class NoSettings:
    """The `Settings` of a method that has none."""

    pass


@dataclass
class Provenance:
    """The record of how a method was fitted, stored in its checkpoint.

    Attributes:
        seconds: The duration of fitting, training and tuning.
        steps: The number of optimiser steps.
        pretraining: A description of any pre-training.
        subjects: The number of training subjects.
        slices: The number of training slices.
        slice_hashes: The hashes of the training and validation slices.
        curve: [step, dB] at each validation, counted from the end of any pre-training.
        trials: The number of combinations of settings that tuning evaluated.
        edges: The settings that were at a boundary of the search space, or not yet searched, when
            tuning reached its trial limit.
        validation_db: The validation score in dB, if one was computed.
    """

    seconds: float = 0.0
    steps: int = 0
    pretraining: str = ""
    subjects: int = 0
    slices: int = 0
    slice_hashes: list[str] = field(default_factory=list)
    curve: list[list[float]] = field(default_factory=list)
    trials: int = 0
    edges: list[str] = field(default_factory=list)
    validation_db: float | None = None


class WarmStart(NamedTuple):
    """The result of an iterative solver that initialises another method.

    Attributes:
        image: The solver's reconstruction, (batch, *operator.domain_shape).
        seconds: The solver's run time.
    """

    image: Tensor
    seconds: float


class Solution(NamedTuple):
    """A reconstruction in the operator's domain.

    Attributes:
        image: (batch, *operator.domain_shape).
        warm_start: The iterative reconstruction that `image` was refined from, if any.
    """

    image: Tensor
    warm_start: WarmStart | None = None

    def map_images(self, function: Callable[[Tensor], Tensor]) -> Solution:
        """Return a solution with a function applied to its image and to that of its warm start.

        Args:
            function: Maps one batch of images to another.
        """
        warm_start = self.warm_start
        return Solution(
            function(self.image),
            warm_start and warm_start._replace(image=function(warm_start.image)),
        )


class Method(nn.Module):
    """A module from a measurement to its (batch, channels, H, W) image, in the data's units.

    A subclass names its `Settings` dataclass and implements `reconstruct`. It may also implement
    `fit` (learning without gradients) and `search_space` (tuning on validation), and name a
    `recipe` (training by gradients).

    Args:
        settings: An instance of the class's `Settings`. None takes the defaults for `task`.
        task: The task to bind the method to. Only methods that learn from data need one.
        **values: Settings by name, in place of `settings`.

    Example:
        >>> from ddl_torch.methods import Modl, TotalVariation
        >>> from ddl_torch.tasks import Mri
        >>> TotalVariation(weight=0.1)
        TotalVariation(weight=0.1)
        >>> Modl(task=Mri(), widths=[8, 16]).settings.rounds
        8
    """

    name: ClassVar[str]
    kind: ClassVar[str] = "classical"
    families: ClassVar[tuple[str, ...]] = tuple(FAMILY_NAMES)
    Settings: ClassVar[type[Any]] = NoSettings
    needs_fit: bool = False
    recipe: ClassVar[str | None] = None
    needs_coil_maps: ClassVar[bool] = True
    # Above 1, a slice depends on `depth - 1` neighbours per side, so a batch must be consecutive.
    depth: int = 1
    fits_data: ClassVar[bool] = True  # Whether the image grid must explain all of the data.
    guided: bool = False  # Whether `reconstruct` reads `measurement.guide`.
    # The settings that only the constructor reads, which `with_settings` therefore rejects.
    constructor_settings: ClassVar[tuple[str, ...]] = ()

    def __init__(self, settings: Any = None, task: Task | None = None, **values: Any) -> None:
        super().__init__()
        class_name = type(self).__name__
        if not isinstance(task, Task | None):
            raise InputError(f"task must be a Task, such as Mri(), or None; got {task!r}.")
        if settings is None:
            settings = self.build_settings(task, values)
            if task is None and self.needs_data(settings):
                raise InputError(f"{class_name} learns from data; task must be a Task, got None.")
        elif values or isinstance(settings, Task | Mapping | str | int | float):
            raise InputError(
                f"{class_name} takes either settings, a {self.Settings.__name__}, or settings by "
                f"keyword, and its task as task=; got settings={settings!r} and {values}."
            )
        self.settings = settings
        self.task = task
        self.provenance = Provenance()

    @classmethod
    def build_settings(cls, task: Task | None, values: Mapping[str, Any]) -> Any:
        """Build and validate the method's `Settings`.

        Args:
            task: Selects the task-dependent defaults. None uses the field defaults.
            values: Settings by name, which override the defaults.

        Raises:
            InputError: If the method does not support `task`, or a setting is invalid.
        """
        name = getattr(cls, "name", cls.__name__)
        if task is not None and task.family not in cls.families:
            raise InputError(f"{name} does not run on the task {task.name}; see `ddl list`.")
        return build_settings(cls.Settings, get_task_defaults(name, task) | dict(values), name)

    @classmethod
    def from_values(cls, task: Task | None, values: Mapping[str, Any]) -> Self:
        """Build the method from settings by name.

        Args:
            task: Selects the defaults. The method stays bound to it only if it learns from data.
            values: Settings by name, which override the defaults.
        """
        settings = cls.build_settings(task, values)
        if task is None and cls.needs_data(settings):
            raise InputError(
                f"{cls.name} must be trained first: run `ddl train method={cls.name}` and use its "
                "model.ckpt."
            )
        return cls(settings, task if cls.needs_data(settings) else None)

    def with_settings(self, **changes: Any) -> Self:
        """Return a method with other settings, which shares its weights with this one.

        Args:
            **changes: New values by name. None of them may be among `constructor_settings`.

        Example:
            >>> from ddl_torch.methods import TotalVariation
            >>> TotalVariation(weight=0.1).with_settings(steps=40)
            TotalVariation(weight=0.1, steps=40)
        """
        current_values = vars(self.settings)
        for key in changes.keys() & self.constructor_settings:
            if changes[key] != current_values[key]:
                raise InputError(
                    f"{key} is fixed at {current_values[key]!r} once {self.name} is built; "
                    f"build another for {key}={changes[key]!r}."
                )
        method = copy(self)
        method.settings = build_settings(
            type(self.settings), current_values | changes, type(self).__name__
        )
        method.provenance = deepcopy(self.provenance)
        return method

    def __repr__(self) -> str:
        name = getattr(self, "name", "")
        defaults = get_default_settings(name, type(self.settings), self.task)
        values = vars(self.settings).items()
        parts = [f"{key}={value!r}" for key, value in values if value != defaults.get(key)]
        if len(parts) > _MAX_REPR_SETTINGS:
            parts[_MAX_REPR_SETTINGS:] = ["..."]
        task = [f"task={self.task.name}"] if self.task else []
        return f"{type(self).__name__}({', '.join(task + parts)})"

    @classmethod
    def needs_data(cls, settings: Any = None) -> bool:
        """Return whether the method must be fitted or trained before use.

        Args:
            settings: An instance of `Settings`. None stands for the defaults.
        """
        return cls.needs_fit or cls.recipe is not None

    def forward(self, measurement: Measurement) -> Tensor:
        """Reconstruct images. For MRI, the images of several sets of maps are combined.

        Args:
            measurement: Data in any units.

        Returns:
            Images in the data's units, (batch, channels, H, W) or (batch, channels, slices, H, W).
        """
        return measurement.combine_channels(self._reconstruct_in_data_units(measurement).image)

    def solve(self, measurement: Measurement) -> Tensor:
        """Reconstruct as `forward` does, but without combining MRI's sets of maps.

        Args:
            measurement: Data in any units.

        Returns:
            Images in the data's units. For MRI, they may have one channel per set of maps.
        """
        has_one_channel = measurement.operator.domain_shape[0] == 1
        return self(measurement) if has_one_channel else self.compute_solution(measurement).image

    def compute_solution(self, measurement: Measurement) -> Solution:
        """Return the image of `solve`, with the warm start that it was refined from.

        Args:
            measurement: Data in any units.
        """
        if getattr(self.forward, "__func__", None) is not Method.forward:
            return Solution(self(measurement))  # A subclass overrides `forward`.
        return self._reconstruct_in_data_units(measurement)

    def _reconstruct_in_data_units(self, measurement: Measurement) -> Solution:
        self.require_family(measurement.family)
        # Working at unit scale makes every method invariant to the units of raw data.
        result = self.reconstruct(measurement.normalise_intensity())
        solution = result if isinstance(result, Solution) else Solution(result)
        return solution.map_images(lambda image: image * measurement.scale)

    def reconstruct(self, measurement: Measurement) -> Tensor | Solution:
        """Reconstruct images at unit scale. Every subclass implements this.

        Args:
            measurement: Data normalised so that their images lie in about [0, 1].

        Returns:
            The image, (batch, *operator.domain_shape), or a `Solution` that holds it.
        """
        raise NotImplementedError

    def fit(self, examples: Sequence[Example], seed: int) -> None:
        """Fit the parameters that are learned without gradients. By default there are none.

        Args:
            examples: Training examples at unit scale.
            seed: The seed of any random draws.
        """

    def load_weights_from(self, source: Method) -> None:
        """Initialise this method's weights from those of another.

        Args:
            source: A fitted method.

        Raises:
            RuntimeError: If the names or shapes of the weights differ.
        """
        self.load_state_dict(source.state_dict())

    def search_space(self) -> dict[str, list[Any]]:
        """Return candidate values by setting. The tuner may extend floats as a geometric series."""
        return {}

    def build_warm_start_method(self, family: str) -> Method | None:
        """Build the iterative method whose result this one refines, or return None.

        Args:
            family: The measurement's family, a key of `FAMILY_NAMES`.
        """
        return None

    def render_atoms(self) -> Tensor | None:
        """Return the dictionary atoms or filters as (K, h, w) images for display, or None."""
        return None

    def get_privacy_warnings(self) -> list[str]:
        """Return warnings about training data that this method's checkpoint would disclose."""
        return []

    def count_parameters(self) -> int:
        """Count the fitted or trained values: all elements of the state dict."""
        return sum(tensor.numel() for tensor in self.state_dict().values())

    def require_family(self, family: str) -> None:
        """Raise `InputError` unless this method, or the task it is bound to, supports a family.

        Args:
            family: The measurement's family, a key of `FAMILY_NAMES`.
        """
        accepted_families = (self.task.family,) if self.task else self.families
        if family not in accepted_families:
            expected = " or ".join(FAMILY_NAMES[name] for name in accepted_families)
            subject = f"this {self.name} model" if self.task else self.name
            raise InputError(f"{subject} takes {expected}, not {FAMILY_NAMES[family]}.")

    def check_training_range(self, measurement: Measurement) -> list[str]:
        """Return a warning for each acquisition parameter that training did not cover.

        Args:
            measurement: The data to check. Numeric parameters have a tolerance of 2%.
        """
        if self.task is None:
            return []
        warnings, training_range = [], self.task.get_training_range()
        for setting, value in measurement.get_acquisition_parameters().items():
            trained_values, is_categorical = (
                training_range.get(setting, [value]),
                isinstance(value, str),
            )
            if not (
                value in trained_values
                or (
                    not is_categorical
                    and 0.98 * min(trained_values) <= value <= 1.02 * max(trained_values)
                )
            ):
                warnings.append(
                    f"{setting} is {value}, but training covered "
                    f"{format_training_range(trained_values)}."
                )
        return warnings


def format_training_range(values: list[Any]) -> str:
    """Format a training range, as in "4 to 8" or "fan and parallel".

    Args:
        values: The numbers or strings that one parameter took in training.
    """
    if isinstance(values[0], str):
        return " and ".join(sorted(set(values)))
    return " to ".join(f"{extremum:g}" for extremum in sorted({min(values), max(values)}))
