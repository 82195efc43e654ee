"""The subcommands that do not use Hydra."""

import warnings
from argparse import Namespace
from collections.abc import Iterable
from dataclasses import fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from ddl_torch._utils.console import escape_unprintable, print_message
from ddl_torch.errors import InputError, prefix_errors_with_path
from ddl_torch.messages import DataWarning

_POSITIONAL_ARGUMENTS = {"command", "action", "model", "input", "path", "file", "folder"}


def run_subcommand(options: Namespace, extra_arguments: list[str]) -> None:
    """Run `demo`, `list`, `inspect`, `infer`, `simulate` or `archive`.

    Args:
        options: The parsed arguments, with the subcommand in `options.command`.
        extra_arguments: The arguments that the parser did not recognise. `inspect`, `infer` and
            `simulate` read them as key=value settings.

    Raises:
        InputError: If one of `extra_arguments` is not a setting of the subcommand.
    """
    if options.command == "inspect":
        _run_inspect(options, extra_arguments)
        return
    takes_settings = options.command in ("infer", "simulate")
    for argument in extra_arguments:
        if not takes_settings or "=" not in argument or argument.startswith("-"):
            raise _build_unknown_argument_error(argument, options)
    if takes_settings:
        with warnings.catch_warnings(action="ignore", category=DataWarning):  # printed as notes
            {"infer": _run_infer, "simulate": _run_simulate}[options.command](
                options, _parse_settings(extra_arguments)
            )
    elif options.command == "archive":
        from ddl_torch.cli import archive

        archive.run_archive_action(options)
    else:
        {"demo": _run_demo, "list": _run_list}[options.command](options)


def _build_unknown_argument_error(argument: str, options: Namespace) -> InputError:
    flags = [name.replace("_", "-") for name in vars(options).keys() - _POSITIONAL_ARGUMENTS]
    matches = get_close_matches(argument.lstrip("-").partition("=")[0], flags, n=1)
    hint = f"did you mean --{matches[0]}?" if matches else f"see `ddl {options.command} --help`."
    return InputError(f"Unknown argument '{argument}'; {hint}")


def _parse_settings(arguments: list[str]) -> dict[str, Any]:
    if not arguments:
        return {}
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException
    from yaml import YAMLError

    try:
        values: Any = OmegaConf.to_container(OmegaConf.from_dotlist(arguments))
    except OmegaConfBaseException, YAMLError:
        raise InputError(f"Cannot read '{' '.join(arguments)}' as key=value settings.") from None
    # `task.views=60` is how train and compare spell it.
    for group in ("task", "method"):
        if isinstance(values.get(group), dict):
            values |= values.pop(group)
    return values


def _run_infer(options: Namespace, settings: dict[str, Any]) -> None:
    from ddl_torch.inference.infer import infer
    from ddl_torch.inference.mri.options import KspaceOptions
    from ddl_torch.io import SinogramOptions
    from ddl_torch.io.files.output_guard import Output, guard_outputs
    from ddl_torch.methods import load_model
    from ddl_torch.methods.loading import resolve_checkpoint_path
    from ddl_torch.methods.registry import run_plugin

    if options.plugin:
        run_plugin(options.plugin)
    method = load_model(options.model, **settings)
    names = ("task", "scale", "blur", "mask", "noise", "guide", "units", "axes", "key", "device")
    keywords = {name: getattr(options, name) for name in names}
    keywords |= {"series": options.series, "keep_stuck_pixels": options.keep_stuck_pixels}
    keywords["sinogram"] = _build_flag_group(SinogramOptions, options, options.input)
    keywords["kspace"] = _build_flag_group(KspaceOptions, options, options.input)
    model_files = filter(None, (resolve_checkpoint_path(options.model), options.plugin))
    guard_outputs([Output(options.output)], model_files)
    _print_result(options, infer(method, options.input, options.output, **keywords))


def _build_flag_group(cls: type, options: Namespace, path: Path) -> Any:
    """Build the dataclass `cls` from the flags of the same names. Errors name `path`."""
    with prefix_errors_with_path(path):
        return cls(**{field.name: getattr(options, field.name) for field in fields(cls)})


def _run_simulate(options: Namespace, settings: dict[str, Any]) -> None:
    from ddl_torch._utils.settings import convert_integral_floats
    from ddl_torch.inference.simulate import simulate
    from ddl_torch.tasks import build_task

    seed = convert_integral_floats(settings.pop("seed", options.seed))
    task = build_task(options.task, settings)
    keywords = {
        "mask": options.mask,
        "seed": seed,
        "units": options.units,
        "series": options.series,
    }
    _print_result(options, simulate(task, options.input, options.output, **keywords))


def _print_result(options: Namespace, notes: Iterable[str]) -> None:
    for note in notes:
        print_message(note)
    print(escape_unprintable(str(options.output)))


def _run_demo(options: Namespace) -> None:
    from ddl_torch.experiments.demo import run_demo

    print(run_demo(options.output))


def _run_inspect(options: Namespace, extra_arguments: list[str]) -> None:
    from ddl_torch._utils.settings import require_known
    from ddl_torch.inference.inspect import inspect
    from ddl_torch.io import SinogramOptions

    keywords = {name: getattr(options, name) for name in ("axes", "key", "oversampling")}
    for argument in extra_arguments:
        key, equals, keywords["subject_pattern"] = argument.partition("=")
        if key.startswith("-") or not equals:
            raise _build_unknown_argument_error(argument, options)
        require_known("inspect setting", [key], ["data.subject_pattern"])
    sinogram = _build_flag_group(SinogramOptions, options, options.path)
    for line in inspect(options.path, sinogram=sinogram, **keywords):
        print(escape_unprintable(line))


def _run_list(options: Namespace) -> None:
    from ddl_torch._utils.resources import list_config_names, list_shipped_checkpoints
    from ddl_torch.methods import get_method_class, list_method_names, load_checkpoint
    from ddl_torch.methods.base import format_training_range
    from ddl_torch.tasks import FAMILY_NAMES, TASKS

    def get_summary(cls: type) -> str:
        return (cls.__doc__ or "").partition("\n")[0]

    def format_families(families: tuple[str, ...]) -> str:
        unsupported = [family for family in FAMILY_NAMES if family not in families]
        return " ".join(families) if len(unsupported) > 1 else " but ".join(["all", *unsupported])

    print("tasks")
    for name, task in TASKS.items():
        print(f"  {name:<16} {get_summary(task)}")
    print("\nmethods (* must be trained)")
    for name in list_method_names():
        cls = get_method_class(name)
        label = name + "*" * cls.needs_data()
        print(
            f"  {label:<16} {cls.kind:<11} {format_families(cls.families):<22} {get_summary(cls)}"
        )
    print("\npresets for method= and methods=")
    print("  " + " ".join(sorted(set(list_config_names("method")) - set(list_method_names()))))
    print("\nshipped checkpoints")
    for name, path in list_shipped_checkpoints().items():
        training_task = load_checkpoint(path).task
        assert training_task is not None
        ranges = (
            f"{key} {format_training_range(values)}"
            for key, values in training_task.get_training_range().items()
        )
        print(f"  {name:<16} {training_task.name}: {', '.join(ranges)}")
    print("\nexperiments\n  " + " ".join(list_config_names("experiment")))
