"""The devices and processes that Lightning trains on."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from lightning.fabric import Fabric
from lightning.fabric.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from ddl_torch.errors import InputError
from ddl_torch.training import slurm

_DDP_STRATEGY = (
    "ddp_find_unused_parameters_true"  # denoising steps leave the data steps' weights unused
)


def _apply_option_defaults(trainer_config: Mapping[str, Any]) -> dict[str, Any]:
    options: dict[str, Any] = {"devices": 1}
    options |= {key: value for key, value in trainer_config.items() if key != "max_steps"}
    if options.get("accelerator", "auto") == "auto":
        # Lightning would also pick Apple's MPS, which lacks sparse tensors and double precision.
        options["accelerator"] = "cuda" if torch.cuda.is_available() else "cpu"
    return options


def build_trainer(options: Mapping[str, Any]) -> Trainer:
    """Construct a Lightning trainer.

    Args:
        options: The keyword arguments of `Trainer`.

    Raises:
        InputError: Lightning rejects the options.
    """
    try:
        return Trainer(**options)
    except (TypeError, ValueError, AttributeError, MisconfigurationException) as error:
        raise InputError(f"trainer: {str(error).splitlines()[0]}") from None


def _build_probe_trainer(trainer_config: Mapping[str, Any]) -> Trainer:
    """Build a trainer without a logger, to validate and resolve the options."""
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    logging.getLogger("lightning.fabric").setLevel(logging.WARNING)
    probe = build_trainer({"logger": False} | _apply_option_defaults(trainer_config))
    if probe.precision not in ("32-true", "bf16-mixed"):
        raise InputError("trainer: training runs in 32-bit or bf16-mixed precision.")
    return probe


def count_processes(trainer_config: Mapping[str, Any]) -> int:
    """Return the number of training processes over all nodes.

    Args:
        trainer_config: The `trainer` section of the configuration.

    Raises:
        InputError: The options are invalid, or do not match the processes of Slurm or torchrun.
    """
    task_count = slurm.count_tasks()
    probe = _build_probe_trainer(trainer_config)
    if task_count is not None:
        slurm.require_matching_tasks(task_count, probe.num_devices, probe.num_nodes)
    process_count, torchrun = probe.num_devices * probe.num_nodes, TorchElasticEnvironment()
    if torchrun.detect() and torchrun.world_size() != process_count:  # or all would be rank zero
        raise InputError(
            f"torchrun started {torchrun.world_size()} processes for {process_count}; give "
            "`ddl train` +trainer.devices and +trainer.num_nodes to match."
        )
    return process_count


def resolve_trainer_options(trainer_config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keyword arguments of `Trainer`, with DDP if there are several processes.

    Args:
        trainer_config: The `trainer` section of the configuration. `max_steps` is dropped.

    Raises:
        InputError: Several devices are combined with a strategy other than DDP.
    """
    if count_processes(trainer_config) == 1:
        return _apply_option_defaults(trainer_config)
    if trainer_config.get("strategy", "auto") not in ("auto", "ddp", _DDP_STRATEGY):
        raise InputError(
            f"trainer.strategy={trainer_config['strategy']}: several devices train by ddp."
        )
    # Lightning expects Slurm to start every process; a single task must start the others itself.
    environment = {"plugins": [LightningEnvironment()]} if slurm.count_tasks() == 1 else {}
    return _apply_option_defaults(trainer_config) | {"strategy": _DDP_STRATEGY} | environment


def get_trainer_device(trainer_config: Mapping[str, Any]) -> torch.device:
    """Return the device of a single-process run.

    Args:
        trainer_config: The `trainer` section of the configuration.

    Raises:
        InputError: It requests several devices.
    """
    if count_processes(trainer_config) > 1:
        raise InputError(
            "trainer: only `ddl train`, without --multirun, takes several devices; "
            "jobs=N spreads a comparison."
        )
    return _build_probe_trainer(trainer_config).strategy.root_device


def is_rank_zero(trainer_config: Mapping[str, Any]) -> bool:
    """Return whether this process has global rank 0, from the launcher's environment.

    It can be called before `launch_processes`.

    Args:
        trainer_config: The `trainer` section of the configuration.
    """
    return _build_probe_trainer(resolve_trainer_options(trainer_config)).is_global_zero


@contextmanager
def launch_processes(trainer_config: Mapping[str, Any]) -> Iterator[Fabric]:
    """Start the other processes, unless Slurm or torchrun has, and wait for them.

    Those that were started here are terminated if this process fails or is terminated.

    Args:
        trainer_config: The `trainer` section of the configuration.

    Yields:
        The launched `Fabric`.
    """
    options = resolve_trainer_options(trainer_config)
    keys = "accelerator", "devices", "num_nodes", "plugins"
    fabric = Fabric(strategy="ddp", **{key: options[key] for key in keys if key in options})
    try:
        fabric.launch()
        yield fabric
    except BaseException:
        for process in fabric.strategy.launcher.procs:  # type: ignore[union-attr]
            process.terminate()
        raise
