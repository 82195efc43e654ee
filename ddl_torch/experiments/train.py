"""The training pipeline of every method: fit, train by gradient descent, tune and save."""

import math
import signal
import time
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from lightning.fabric import Fabric
from lightning.pytorch.callbacks import LearningRateMonitor, ModelCheckpoint, Timer
from lightning.pytorch.loggers import TensorBoardLogger
from torch.utils.tensorboard import SummaryWriter

from ddl_torch._utils.console import console, print_message, print_status
from ddl_torch.data.split import list_digests
from ddl_torch.errors import InputError
from ddl_torch.evaluation.metrics import Scoring, select_primary_metric
from ddl_torch.experiments.checkpointing import KeepSigtermHandler, ResumeCheckpointIO
from ddl_torch.experiments.run_directory import RunDirectory, get_data_identity
from ddl_torch.experiments.training_plan import TrainingPlan
from ddl_torch.experiments.tuning import tune_settings
from ddl_torch.io.files.permissions import restrict_permissions
from ddl_torch.messages import DataWarning, WarningMessage
from ddl_torch.methods import Method, load_checkpoint, save_checkpoint
from ddl_torch.methods.unrolled import Unrolled
from ddl_torch.training import (
    ImageLogger,
    Recipe,
    ScanDataModule,
    StepProgress,
    build_lightning_module,
    distributed,
)
from ddl_torch.training.callbacks import ValidationCurve, collect_logged_images, log_images

# A checkpoint follows each epoch.
_VALIDATION_COUNT, _MIN_EPOCH_STEPS, _MAX_EPOCH_STEPS = 10, 20, 100


def train_method(
    plan: TrainingPlan, data: ScanDataModule, output_directory: Path, config_yaml: str = ""
) -> Method:
    """Train a method and write `model.ckpt`, resuming an earlier call with the same arguments.

    Args:
        plan: The method and its training settings.
        data: The training and validation data.
        output_directory: The run's directory.
        config_yaml: The config to record in `private/config.yaml`.

    Returns:
        The trained and tuned method. On ranks other than 0 it is not tuned.
    """
    directory, is_single_process = (
        RunDirectory.from_path(output_directory),
        distributed.count_processes(plan.trainer_options) == 1,
    )
    distributed.resolve_trainer_options(
        plan.trainer_options
    )  # validates them before anything is written
    if not is_single_process and plan.recipe is None:
        raise InputError(f"{plan.method.name} takes no gradient steps, and so only one device.")
    with ExitStack() as stack:
        if is_single_process or distributed.is_rank_zero(plan.trainer_options):
            stack.enter_context(
                directory.open(data, get_data_identity(data) | plan.get_identity(), config_yaml)
            )
            if not is_single_process:
                print_status(
                    f"waiting for all {distributed.count_processes(plan.trainer_options)} processes"
                )
        if is_single_process:
            return run_training_pipeline(
                plan, data, directory, distributed.get_trainer_device(plan.trainer_options)
            )
        fabric = stack.enter_context(distributed.launch_processes(plan.trainer_options))
        if not fabric.is_global_zero:
            stack.enter_context(_mute_console())
        return run_training_pipeline(plan, data, directory, fabric.device, fabric)


@contextmanager
def _mute_console() -> Iterator[None]:
    was_quiet, console.quiet = console.quiet, True
    try:
        yield
    finally:
        console.quiet = was_quiet


def run_training_pipeline(
    plan: TrainingPlan,
    data: ScanDataModule,
    directory: RunDirectory,
    device: torch.device,
    fabric: Fabric | None = None,
) -> Method:
    """Fit, train, tune and save a method, skipping the stages that are already stored.

    Args:
        plan: The method and its training settings.
        data: The training and validation data.
        directory: The run's directory, with its identity already recorded.
        device: The device for fitting and tuning.
        fabric: The processes of a distributed run. Only gradient steps are distributed.

    Returns:
        The trained and tuned method. On ranks other than 0 it is not tuned.
    """
    model_path = directory.public / "model.ckpt"
    if model_path.exists():
        method = load_checkpoint(model_path)
        if plan.recipe is None or method.provenance.steps >= plan.recipe.steps:
            print_status(f"{method.name}: already finished")
            return method.to(device)

    with fabric.rank_zero_first() if fabric else nullcontext():  # the other ranks load rank 0's fit
        method = _fit_or_load(plan, data, directory.private / "fitted.ckpt", device)
    if plan.recipe is not None:
        recipe = plan.recipe
        if recipe.self_supervised or data.split.lacks_reference():
            print_status(f"{method.name}: learning from the measured samples alone")
            recipe = replace(recipe, self_supervised=True, pretraining_share=0.0)
        _run_gradient_descent(method, recipe, plan.trainer_options, data, directory)
    if fabric and not fabric.is_global_zero:
        return method
    method = _tune_and_validate(method.to(device).eval(), plan, data, directory.public, device)
    method.task = method.task and data.get_effective_task()
    save_checkpoint(method, model_path)
    for message in method.get_privacy_warnings():
        restrict_permissions(model_path, data.split.list_source_paths())
        print_message(f"{model_path}: {message}")
    return method


def _fit_or_load(
    plan: TrainingPlan, data: ScanDataModule, fitted_path: Path, device: torch.device
) -> Method:
    if fitted_path.exists():
        return load_checkpoint(fitted_path).to(device)
    method, split, start_time = plan.method.to(device), data.split, time.perf_counter()
    needs_data = method.needs_data(method.settings)
    training_subjects = split.train if needs_data else []
    tuning_subjects = split.validation if needs_data or method.search_space() else []
    method.provenance = replace(
        method.provenance,
        subjects=len(training_subjects),
        slices=len(list_digests(training_subjects)),
        slice_hashes=sorted(
            {*method.provenance.slice_hashes, *list_digests(training_subjects + tuning_subjects)}
        ),
    )
    if method.needs_fit and plan.weights_path is None:
        print_status(f"{method.name}: fitting")
        method.fit(data.sample_fit_examples(device), data.training_seed)
        method.provenance.seconds = time.perf_counter() - start_time
        save_checkpoint(method, fitted_path)
    return method


def _run_gradient_descent(
    method: Method,
    recipe: Recipe,
    options: Mapping[str, Any],
    data: ScanDataModule,
    directory: RunDirectory,
) -> None:
    max_epoch_steps = min(
        max(math.ceil(recipe.steps / _VALIDATION_COUNT), _MIN_EPOCH_STEPS), _MAX_EPOCH_STEPS
    )
    data.batch_size = recipe.batch_size
    epoch_count = math.ceil(recipe.steps / max_epoch_steps)
    data.steps_per_epoch = math.ceil(recipe.steps / epoch_count)
    options = distributed.resolve_trainer_options(options)
    timer = Timer(options.pop("max_time", None), verbose=False)
    # The steps after a long pre-training still need enough validations to assess convergence.
    pretraining_steps = (
        recipe.count_pretraining_steps(recipe.steps) if isinstance(method, Unrolled) else 0
    )
    curve = ValidationCurve(
        pretraining_steps,
        math.ceil(epoch_count * (1 - pretraining_steps / recipe.steps) / _VALIDATION_COUNT) or 1,
    )
    checkpoint_callback = ModelCheckpoint(
        directory.private, "resume", enable_version_counter=False, save_on_train_epoch_end=True
    )
    defaults: dict[str, Any] = {
        "max_steps": recipe.steps,
        "max_epochs": -1,  # a resumed run counts one epoch twice
        "check_val_every_n_epoch": math.ceil(epoch_count / _VALIDATION_COUNT),
        "num_sanity_val_steps": 0,
        "log_every_n_steps": max(1, data.steps_per_epoch // 20),
        "enable_model_summary": False,
        "logger": TensorBoardLogger(
            directory.public, "tensorboard", version="", default_hp_metric=False
        ),
        "callbacks": [timer, curve, checkpoint_callback, ImageLogger(), KeepSigtermHandler()],
    }
    if options.get("logger", True):
        defaults["callbacks"].append(LearningRateMonitor("step"))
    if options.get("enable_progress_bar", True):
        defaults["callbacks"].append(StepProgress())
    resume_path = directory.private / "resume.ckpt"
    # Under Slurm, Lightning loads any hpc_ckpt_* in this directory, by default the working one.
    options["default_root_dir"] = directory.private
    options["plugins"] = [*(options.get("plugins") or []), ResumeCheckpointIO(resume_path)]
    trainer = distributed.build_trainer(defaults | options)
    torch.manual_seed(data.training_seed + trainer.global_rank)  # for dropout
    print_status(f"{method.name}: {'resuming' if resume_path.exists() else 'training'}")
    with warnings.catch_warnings():
        # These do not apply: batches are cheap and indexed by step, and the run owns the directory.
        for pattern in ("many workers", "is not resumable|before the epoch ended", "is not empty"):
            warnings.filterwarnings("ignore", f".*({pattern})")
        warnings.filterwarnings("ignore", ".*LeafSpec")  # from Lightning's own use of torch
        warnings.filterwarnings("ignore", category=DataWarning)  # printed with the split
        module, ckpt_path = (
            build_lightning_module(method, recipe),
            resume_path if resume_path.exists() else None,
        )
        try:
            trainer.fit(module, datamodule=data, ckpt_path=ckpt_path, weights_only=True)
        except SystemExit as interruption:
            print_status(f"{method.name}: stopped; the same command resumes.")
            if interruption.code not in (
                None,
                1,
            ):  # Lightning's own statuses for SIGTERM and SIGINT
                raise
            signal_number = signal.SIGTERM if trainer.received_sigterm else signal.SIGINT
            raise SystemExit(128 + signal_number) from None
    seconds = method.provenance.seconds + timer.time_elapsed("train")
    training_record: dict[str, Any] = {"steps": trainer.global_step, "curve": curve.points}
    method.provenance = replace(method.provenance, seconds=seconds, **training_record)
    if pretraining_steps:
        method.provenance.pretraining = (
            f"{pretraining_steps} steps of {recipe.pretraining.replace('_', ' ')}"
        )


@torch.no_grad()
def _tune_and_validate(
    method: Method,
    plan: TrainingPlan,
    data: ScanDataModule,
    output_directory: Path,
    device: torch.device,
) -> Method:
    slices = data.select_validation_slices()
    examples = [slices[index].to(device).measure() for index in range(len(slices))]
    if tunable_names := [name for name in method.search_space() if name not in plan.fixed_settings]:
        print_status(f"{method.name}: tuning {', '.join(tunable_names)} on validation")
        method.task = data.task  # its settings now suit this task alone
        start_time = time.perf_counter()
        method, solutions = tune_settings(method, examples, plan.fixed_settings, plan.max_trials)
        method.provenance.seconds += time.perf_counter() - start_time
        if truncated_names := ", ".join(method.provenance.edges):
            text = f"tuning_trials={plan.max_trials} cut the search for {truncated_names} short."
            print_message(WarningMessage(f"{method.name}: {text}"))
    else:
        solutions = [method.solve(example.measurement) for example in examples]

    scores, step = [], method.provenance.steps
    with SummaryWriter(str(output_directory / "tensorboard")) as writer:
        for index, (example, solution) in enumerate(zip(examples, solutions, strict=True)):
            scores.append(Scoring().score_solution(solution, example))
            images = collect_logged_images(solution, example)
            log_images(writer, method, images, data.task.family, index, len(examples), step)
        means = {name: float(torch.cat([s[name] for s in scores]).mean()) for name in scores[0]}
        for name, value in means.items():
            writer.add_scalar(f"final_validation/{name}", value, step)
    method.provenance.validation_db = means[select_primary_metric(means)]
    print_status(f"{method.name}: {method.provenance.validation_db:.2f} dB on validation")
    return method
