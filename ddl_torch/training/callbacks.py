"""Callbacks that record the score and the TensorBoard images of each validation."""

from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from ddl_torch.data import Batch
from ddl_torch.evaluation import figures
from ddl_torch.evaluation.metrics import select_primary_metric
from ddl_torch.methods import Method
from ddl_torch.tasks import Example

_LOGGED_SLICE_COUNT = 3


def get_validation_score(trainer: Trainer) -> float:
    """Return the primary metric of the latest validation, in dB.

    Args:
        trainer: A trainer that has validated at least once.
    """
    scores = {name.removeprefix("validation/"): x for name, x in trainer.callback_metrics.items()}
    return float(scores[select_primary_metric(scores)])


class ValidationCurve(Callback):
    """Records [steps since `start_step`, dB] at each validation, across resumed runs.

    Args:
        start_step: The global step after which scores are recorded.
        epoch_interval: The number of epochs between validations from that step on.
    """

    def __init__(self, start_step: int, epoch_interval: int) -> None:
        self.start_step, self.epoch_interval = start_step, epoch_interval
        self.points: list[list[float]] = []

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        if trainer.global_step >= self.start_step:
            trainer.check_val_every_n_epoch = self.epoch_interval

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.global_step > self.start_step:
            self.points.append(
                [trainer.global_step - self.start_step, get_validation_score(trainer)]
            )

    def state_dict(self) -> dict[str, Any]:
        return {"points": self.points}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.points = state_dict["points"]


class ImageLogger(Callback):
    """Logs a few reconstructions, their error maps and any atoms at each validation."""

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: Any,
        outputs: Any,
        batch: Batch,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if isinstance(trainer.logger, TensorBoardLogger) and not trainer.sanity_checking:
            writer, slice_count = trainer.logger.experiment, int(trainer.num_val_batches[0])
            position = batch_idx, slice_count, trainer.global_step
            log_images(writer, pl_module.method, outputs, batch.task.family, *position)


def collect_logged_images(solution: Tensor, example: Example) -> dict[str, Tensor]:
    """Return the reconstruction, the target and the direct reconstruction for `log_images`.

    Args:
        solution: The output of `Method.solve`.
        example: The measurement and its target.
    """
    measurement, target = example
    image, direct_image = map(
        measurement.combine_channels, (solution, measurement.reconstruct_direct())
    )
    return {"image": image, "target": target, "first_image": direct_image}


def log_images(
    writer: SummaryWriter,
    method: Method,
    images: dict[str, Tensor],
    family: str,
    slice_index: int,
    slice_count: int,
    step: int,
) -> None:
    """Log a validation slice if it is one of up to three evenly spaced ones.

    Args:
        writer: The TensorBoard writer.
        method: The method, whose atoms are logged with slice 0.
        images: The output of `collect_logged_images`.
        family: The task family, which selects the display window.
        slice_index: The index of the slice in the validation set.
        slice_count: The size of the validation set.
        step: The training step.
    """
    if slice_index == 0 and (atoms := method.render_atoms()) is not None:
        writer.add_image("atoms", figures.render_atom_grid(atoms), step)
    stride = -(-slice_count // _LOGGED_SLICE_COUNT)
    if slice_index % stride != stride // 2:
        return
    direct_image, image, target = (
        figures.extract_preview(images[k]) for k in ("first_image", "image", "target")
    )
    grey_images = [
        figures.render_greyscale(plane, family) for plane in (direct_image, image, target)
    ]
    error_maps = [
        figures.render_error_map(plane, target, family) for plane in (direct_image, image)
    ]
    writer.add_image(
        f"direct_reconstruction_target/{slice_index}", figures.tile_horizontally(grey_images), step
    )
    writer.add_image(
        f"error_direct_reconstruction/{slice_index}", figures.tile_horizontally(error_maps), step
    )
