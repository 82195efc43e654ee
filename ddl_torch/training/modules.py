"""The Lightning modules. Each wraps a method and adds only how it is trained."""

from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torch.nn import functional

from ddl_torch._utils.devices import disable_autocast
from ddl_torch.data import Batch
from ddl_torch.errors import InputError
from ddl_torch.evaluation.metrics import PRIMARY_METRICS, Scoring
from ddl_torch.methods import Method
from ddl_torch.methods.defaults import get_recipe_defaults
from ddl_torch.methods.dictionary.lista import ListaDictionary
from ddl_torch.methods.unrolled import Unrolled
from ddl_torch.methods.unrolled.denoising_samples import sample_noisy_crops
from ddl_torch.tasks import Measurement, MriMeasurement
from ddl_torch.tasks.base import create_generator
from ddl_torch.tasks.mri.self_supervision import (
    SelfSupervisedExample,
    compute_held_out_loss,
    split_samples,
)
from ddl_torch.training.callbacks import collect_logged_images
from ddl_torch.training.data_module import ScanDataModule
from ddl_torch.training.recipe import Recipe


class ReconstructionModule(LightningModule):
    """Trains any method on the batches of a `ScanDataModule`, under any `Trainer`.

    Args:
        method: The method to train in place.
        recipe: The loss, optimiser and schedule. By default, those of `ddl train`.
    """

    def __init__(self, method: Method, recipe: Recipe | None = None) -> None:
        super().__init__()
        self.method = method.train()
        self.recipe = recipe or _build_default_recipe(method)

    def forward(self, measurement: Measurement) -> Tensor:
        """Reconstruct images with combined channels, (batch, 1, [slices,] H, W).

        Args:
            measurement: A batch of measurements.
        """
        return measurement.combine_channels(self.solve(measurement))

    def solve(self, measurement: Measurement) -> Tensor:
        """Run the method, and return its solution before channels are combined.

        Args:
            measurement: A batch of measurements.
        """
        return self.method.solve(measurement)

    def compute_loss(self, batch: Batch) -> Tensor:
        """Simulate a batch, and return its scalar supervised or self-supervised loss.

        Args:
            batch: A training batch.
        """
        measurement, target = example = batch.measure()
        if not (self.recipe.self_supervised or isinstance(example, SelfSupervisedExample)):
            return self.recipe.compute_image_loss(self(measurement), target)
        assert isinstance(measurement, MriMeasurement)
        held_out_fraction, generator = (
            self.recipe.held_out_share,
            create_generator(batch.seeds, "split"),
        )
        input_measurement, held_out = split_samples(measurement, held_out_fraction, generator)
        return compute_held_out_loss(self.solve(input_measurement), held_out)

    def training_step(self, batch: Batch) -> Tensor:
        loss = self.compute_loss(batch)
        if not loss.isfinite():
            raise InputError(
                f"The loss of {self.method.name} became {loss.item()} at step {self.global_step}; "
                "lower method.recipe.learning_rate and train into a new directory."
            )
        self.log("train/loss", loss, prog_bar=True, batch_size=len(batch.images))
        return loss

    def validation_step(self, batch: Batch) -> dict[str, Tensor]:
        return self._score_batch(batch, "validation")

    def test_step(self, batch: Batch) -> dict[str, Tensor]:
        return self._score_batch(batch, "test")

    def configure_optimizers(self) -> Any:
        optimiser = self.recipe.build_optimiser(self.method)
        total = self._get_total_steps()
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimiser, lambda step: self.recipe.compute_rate_factor(step, total)
        )
        return {"optimizer": optimiser, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        if self.recipe.gradient_clip is not None:
            torch.nn.utils.clip_grad_norm_(self.parameters(), self.recipe.gradient_clip)

    def _get_total_steps(self) -> int:
        estimated_steps = self.trainer.estimated_stepping_batches
        return int(estimated_steps) if 0 < estimated_steps < float("inf") else self.recipe.steps

    def _score_batch(self, batch: Batch, stage: str) -> dict[str, Tensor]:
        example = batch.measure()
        solution = self.solve(example.measurement)
        with disable_autocast(solution.device):
            scores, images = (
                Scoring().score_solution(solution, example),
                collect_logged_images(solution, example),
            )
        if isinstance(example, SelfSupervisedExample):
            scores["loss"] = compute_held_out_loss(solution, example.held_out)
        else:
            scores["loss"] = self.recipe.compute_image_loss(images["image"], example.target)
        for name, values in scores.items():
            in_progress_bar, batch_size = name in PRIMARY_METRICS, len(solution)
            self.log(
                f"{stage}/{name}",
                values.mean(),
                in_progress_bar,
                batch_size=batch_size,
                sync_dist=True,
            )
        return images


class VdsrModule(ReconstructionModule):
    """Plain supervised training, on batches of small crops."""


class UnrolledModule(ReconstructionModule):
    """Pre-trains the prior if the recipe requests it, then trains all iterations end to end."""

    method: Unrolled

    def solve(self, measurement: Measurement) -> Tensor:
        if self._is_pretraining("single_round"):
            return self.method.with_settings(rounds=1).solve(measurement)
        return self.method.solve(measurement)

    def compute_loss(self, batch: Batch) -> Tensor:
        if not self._is_pretraining("denoising") or self.recipe.self_supervised:
            return super().compute_loss(batch)
        target = batch.task.compute_normalised_targets(batch.images, batch.field_mm, batch.seeds)
        noisy, clean, noise_sigma = sample_noisy_crops(
            target, create_generator(batch.seeds, "noise")
        )
        return self.recipe.compute_image_loss(self.method.prior(noisy, noise_sigma, 0), clean)

    def _is_pretraining(self, kind: str) -> bool:
        if self.recipe.pretraining != kind or self._trainer is None:
            return False
        is_fitting = self.trainer.state.fn == "fit"
        return is_fitting and self.global_step < self.recipe.count_pretraining_steps(
            self._get_total_steps()
        )


class ListaModule(UnrolledModule):
    """Trains dictionaries, thresholds and steps from K-SVD, keeping the low atoms at unit norm."""

    method: ListaDictionary

    def on_fit_start(self) -> None:
        if not self.method.pairs[0].low.any():
            data: ScanDataModule = self.trainer.datamodule  # type: ignore[attr-defined]
            if self.trainer.is_global_zero:
                self.method.fit(data.sample_fit_examples(self.device), data.training_seed)
            fitted = {name: value.cpu() for name, value in self.method.state_dict().items()}
            self.method.load_state_dict(self.trainer.strategy.broadcast(fitted))

    @torch.no_grad()
    def on_train_batch_end(self, *_: Any) -> None:
        if self.method.settings.learn_atoms:
            for pair in self.method.pairs:
                pair.low.copy_(functional.normalize(pair.low, dim=1))


class ModlModule(UnrolledModule):
    """Trains MoDL's shared denoiser and its weights λ."""


def _build_default_recipe(method: Method) -> Recipe:
    """Build the recipe that `ddl train` gives this method on its task."""
    values = get_recipe_defaults(method.recipe or "", method.task)
    if method.guided or method.depth > 1:  # Denoising steps need single, unguided slices.
        values["pretraining_share"] = 0.0
    return Recipe(**values)


def build_lightning_module(method: Method, recipe: Recipe) -> ReconstructionModule:
    """Wrap a method in the Lightning module that trains it.

    Args:
        method: The method, whose `recipe` name selects the module class.
        recipe: The loss, optimiser and schedule.
    """
    modules = {"lista": ListaModule, "vdsr": VdsrModule, "modl": ModlModule}
    return modules.get(method.recipe or "", ReconstructionModule)(method, recipe)
