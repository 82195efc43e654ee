"""`ddl train` and `ddl compare`: the Hydra applications and their config resolvers."""

from __future__ import annotations  # `inspect.signature` must not evaluate the deferred names

import os
import re
import sys
from argparse import ArgumentParser
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

import hydra
from hydra._internal.callbacks import Callbacks
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, ListConfig, Node, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from ddl_torch._utils.console import print_status
from ddl_torch._utils.resources import CONFIG_DIRECTORY, list_config_names
from ddl_torch._utils.settings import build_settings, create_unknown_name_error
from ddl_torch.cli.config.files import accept_byte_order_marks
from ddl_torch.cli.config.keys import explain_override_error
from ddl_torch.cli.config.overrides import (
    find_plugin_paths,
    format_literal_override,
    list_overridden_keys,
    prepare_override,
    redact_command,
)
from ddl_torch.cli.config.run_inputs import list_inputs
from ddl_torch.cli.config.values import (
    add_fixed_settings,
    get_positive_integer,
    resolve_config,
    resolve_job_config,
)
from ddl_torch.errors import InputError

if TYPE_CHECKING:
    from ddl_torch.tasks import Task
    from ddl_torch.training import ScanDataModule

_MULTIRUN_FLAGS = {"-m", "--multirun"}


def run_hydra_command(command: str, arguments: list[str]) -> None:
    """Compose a command's config with Hydra, and run it once or as a multirun.

    Args:
        command: `train` or `compare`, which is also the name of the primary config.
        arguments: The overrides and Hydra flags that follow the command.

    Raises:
        InputError: For invalid input, including the errors of Hydra, OmegaConf and YAML.
    """
    register_resolvers()
    accept_byte_order_marks()
    is_multirun = bool(_MULTIRUN_FLAGS & set(arguments))
    original_argv = sys.argv  # Lightning starts the other ranks with it

    def run_job(config: DictConfig) -> None:
        try:
            _run_plugins(config.get("plugins") or [])
            with patch.object(sys, "argv", original_argv):
                run_train_command(config) if command == "train" else run_compare_command(
                    config, argv
                )
        except (InputError, OSError, HydraException, OmegaConfBaseException, YAMLError) as error:
            raise _WrappedJobError(error) from None

    try:
        argv = [
            f"ddl {command}",
            *(prepare_override(argument, is_multirun=is_multirun) for argument in arguments),
        ]
        if command == "train" and (plugins := find_plugin_paths(arguments)):
            _register_plugin_configs(plugins)
        _launch_hydra(run_job, command, argv)
    except MissingConfigException as error:
        group, _, name = str(error.missing_cfg_file).partition("/")
        if error.options:
            raise create_unknown_name_error(group, name, error.options) from None
        raise InputError(str(error).splitlines()[0]) from None
    except (HydraException, OmegaConfBaseException, YAMLError) as error:
        raise explain_override_error(error) or InputError(_summarise_error(error)) from None


def _run_plugins(paths: object) -> None:
    from ddl_torch.methods.registry import run_plugin

    if not isinstance(paths, list | ListConfig):
        raise InputError(f"plugins={paths} must be a list, as in plugins=[my_net.py].")
    for path in paths:
        run_plugin(Path(str(path)).expanduser())


def _register_plugin_configs(paths: list[str]) -> None:
    """Register a config for each plugin method, as Hydra resolves `method=` before any job."""
    from ddl_torch.methods import list_method_names

    _run_plugins(paths)
    for name in set(list_method_names()) - set(list_config_names("method")):
        ConfigStore.instance().store(name, {"name": name}, group="method")


class _WrappedJobError(BaseException):
    """Wraps a job's error in a `BaseException`, since Hydra adds a line to every `Exception`."""


def _launch_hydra(job: Callable[[DictConfig], None], config_name: str, argv: list[str]) -> None:
    notify_callbacks = Callbacks.on_multirun_start

    def start_multirun(callbacks: Callbacks, config: DictConfig, **arguments: Any) -> None:
        _prepare_sweep_directory(config)
        notify_callbacks(callbacks, config, **arguments)

    try:
        with (
            # A callback of our own could not refuse a sweep: Hydra turns its errors into warnings.
            patch.object(Callbacks, "on_multirun_start", start_multirun),
            patch.object(sys, "argv", argv),
            patch.dict(os.environ, HYDRA_FULL_ERROR="1"),  # or Hydra prints the errors itself
            patch.object(ArgumentParser, "_check_help"),  # which refuses Hydra 1.3's lazy help text
            # By itself, Hydra takes no flag between two overrides.
            patch.object(ArgumentParser, "parse_args", ArgumentParser.parse_intermixed_args),
        ):
            hydra.main(str(CONFIG_DIRECTORY), config_name, version_base="1.3")(job)()
    except _WrappedJobError as wrapper:
        raise wrapper.args[0] from None


def _prepare_sweep_directory(config: DictConfig) -> None:
    """Check and restrict `out/private` before Hydra writes the config, with its paths, there."""
    from ddl_torch.experiments import private_directory

    if (directory := Path(config.hydra.sweep.dir)).name == "private":
        private_directory.require_no_foreign_files(directory)
        private_directory.create_private_directory(directory)


def _summarise_error(error: Exception) -> str:
    if isinstance(error, YAMLError):
        return " ".join(str(error).split())
    line = str(error).splitlines()[0]
    return re.sub(r"^(Key|Input)Error raised while resolving interpolation: ", "", line)


def register_resolvers() -> None:
    """Register the OmegaConf resolvers that the shipped configs use.

    `${per_family:{ct: 3, default: 1}}` is the value for the task, or else its family, or the
    default, or null.

    `${method_default:modl}` is that method's default, on the task, for the key that holds it.
    `${recipe_default:modl}` is the same for a key of the recipe.

    `${small_pixels:3}` is the length of 3 pixels once enlarged, at scale 3 if the task has none.

    `${if_public:[a,b]}` is those subjects while data.path lies in DDL_DATA, and else none.
    """

    def resolve_per_family(values: dict[str, Any], *, _root_: DictConfig) -> Any:
        keys = _root_.task.name, _build_default_task(_root_).family, "default"
        return next((values[key] for key in keys if key in values), None)

    def resolve_method_default(name: str, *, _node_: Node, _root_: DictConfig) -> Any:
        task = _build_default_task(_root_)
        from ddl_torch.methods import defaults, get_method_class

        values = defaults.get_default_settings(name, get_method_class(name).Settings, task)
        return values[str(_node_._key())]

    def resolve_recipe_default(name: str, *, _node_: Node, _root_: DictConfig) -> Any:
        task = _build_default_task(_root_)
        from ddl_torch.methods import defaults

        return defaults.get_recipe_defaults(name, task)[str(_node_._key())]

    def resolve_small_pixels(count: int, *, _root_: DictConfig) -> int:
        return round(count * _root_.task.get("scale", 3))

    def resolve_if_public(names: list[str], *, _root_: DictConfig) -> list[str]:
        unresolved: Any = OmegaConf.to_container(_root_.data)
        return list(names) if "oc.env:DDL_DATA" in str(unresolved["path"]) else []

    OmegaConf.register_new_resolver("if_public", resolve_if_public, replace=True)
    OmegaConf.register_new_resolver("method_default", resolve_method_default, replace=True)
    OmegaConf.register_new_resolver("recipe_default", resolve_recipe_default, replace=True)
    OmegaConf.register_new_resolver("small_pixels", resolve_small_pixels, replace=True)
    OmegaConf.register_new_resolver("per_family", resolve_per_family, replace=True)


def _build_default_task(config: DictConfig) -> Task:
    from ddl_torch.tasks import build_task

    return build_task(config.task.name)


def run_train_command(config: DictConfig) -> None:
    """Run one job of `ddl train`, and print the path of its checkpoint.

    Args:
        config: The composed config.
    """
    from ddl_torch.experiments.run_directory import RunDirectory
    from ddl_torch.experiments.train import train_method
    from ddl_torch.experiments.training_plan import TrainingPlan
    from ddl_torch.experiments.tuning import DEFAULT_MAX_TRIALS
    from ddl_torch.training import distributed

    values = resolve_job_config(config, "train")
    data, output_directory = _build_data_module(values), _get_output_directory(values)
    overridden_keys = list_overridden_keys(HydraConfig.get().overrides.task)
    method = add_fixed_settings(
        values["method"], [key.rpartition("method.")[2] for key in overridden_keys]
    )
    max_trials = get_positive_integer(values, "tuning_trials") or DEFAULT_MAX_TRIALS
    plan = TrainingPlan.from_config(method, data.task, values["trainer"], data.seed, max_trials)
    if _is_multirun():
        distributed.get_trainer_device(
            plan.trainer_options
        )  # each further process would repeat the whole sweep
    RunDirectory.from_path(output_directory).guard_inputs(list_inputs(values, data.settings))
    train_method(plan, data, output_directory, OmegaConf.to_yaml(values))
    if distributed.is_rank_zero(plan.trainer_options):
        print(output_directory / "model.ckpt")


def run_compare_command(config: DictConfig, argv: list[str]) -> None:
    """Run one job of `ddl compare`.

    Args:
        config: The composed config.
        argv: The program name and the quoted arguments, which `jobs=N` launches again.
    """
    from ddl_torch.cli.config import comparison

    values, launch_jobs = resolve_job_config(config, "compare"), None
    if max_jobs := get_positive_integer(values, "jobs"):
        if _is_multirun() or HydraConfig.get().runtime.choices["hydra/launcher"] == "basic":
            raise InputError(
                "jobs needs hydra/launcher=submitit_slurm or submitit_local, from the extra "
                "`cluster`, and no --multirun."
            )
        # Resolved here, since each job would give ${now:...} another value.
        launch_jobs = partial(
            _launch_jobs,
            [*argv, format_literal_override("++out", str(_get_output_directory(values)))],
            max_jobs,
        )
    command = redact_command("ddl compare", HydraConfig.get().overrides.task)
    comparison.run_from_config(
        values, _build_data_module(values), _get_output_directory(values), command, launch_jobs
    )


def _launch_jobs(argv: list[str], max_jobs: int, run_count: int) -> None:
    """Repeat the command as a multirun over job indices, through the configured launcher."""
    job_count = min(max_jobs, run_count)
    multirun_argv = [argv[0], f"++job=range({job_count})", *argv[1:], "--multirun"]
    print_status(f"{run_count} runs in {job_count} jobs; their logs are in private/.submitit")
    GlobalHydra.instance().clear()
    try:
        with redirect_stdout(sys.stderr):  # where Hydra lists the jobs
            _launch_hydra(_run_comparison_job, "compare", multirun_argv)
    except RuntimeError as error:  # submitit's, as soon as one job is killed or refused
        raise InputError(
            f"a job was killed or refused ({_summarise_error(error)}); once the others have ended, "
            "the same command goes on."
        ) from None


def _run_comparison_job(config: DictConfig) -> None:
    from ddl_torch.cli.config import comparison

    register_resolvers()
    accept_byte_order_marks()
    _run_plugins(config.get("plugins") or [])
    values = resolve_config(config)
    comparison.run_job(values, _build_data_module(values), Path(values["out"]))


def _build_data_module(values: dict[str, Any]) -> ScanDataModule:
    from ddl_torch.data import DataSettings
    from ddl_torch.tasks import build_task
    from ddl_torch.training import ScanDataModule

    settings = dict(values["task"])
    task = build_task(settings.pop("name"), settings)
    return ScanDataModule(
        task, build_settings(DataSettings, values["data"], "data"), seed=values["seed"]
    )


def _get_output_directory(values: dict[str, Any]) -> Path:
    """Return `out`, or its numbered subdirectory for a job of a multirun."""
    directory = Path(str(values["out"])).expanduser()
    return directory / str(HydraConfig.get().job.num) if _is_multirun() else directory


def _is_multirun() -> bool:
    return HydraConfig.get().mode == RunMode.MULTIRUN
