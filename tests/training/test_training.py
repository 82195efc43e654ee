import pytest
import torch
from lightning.pytorch import Trainer
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from ddl_torch.data import DataSettings
from ddl_torch.errors import InputError
from ddl_torch.experiments.train import train_method
from ddl_torch.experiments.training_plan import TrainingPlan
from ddl_torch.methods import build_method
from ddl_torch.tasks import FewViewCt, Mri, SuperResolution
from ddl_torch.training import ListaModule, ModlModule, Recipe, ScanDataModule, VdsrModule
from ddl_torch.training.muon import Muon

# Lightning's advice on loaders and its own deprecations, which a user's Trainer also prints.
pytestmark = pytest.mark.filterwarnings("ignore:.*(many workers|LeafSpec)")

TRAINER_OPTIONS = {"enable_progress_bar": False, "accelerator": "cpu"}
CT, MRI = FewViewCt(size=32, views=10), Mri(coils=4, calibration=10, size=40)
LISTA = {"atoms": 16, "patch": 4, "ksvd_rounds": 2, "training_patches": 2000}
PAPER_MODL = {"denoiser": "cnn", "widths": [8, 8], "start": "adjoint", "rounds": 2}


def create_data_module(task, data_directory, **options):
    settings = DataSettings(
        path=str(data_directory), fit_megapixels=0.01, validation_slices=2, **options
    )
    return ScanDataModule(task, settings)


@pytest.mark.parametrize(
    ("module", "name", "task", "settings"),
    [
        (VdsrModule, "vdsr", SuperResolution(), {"depth": 4, "width": 12}),
        (ListaModule, "lista", SuperResolution(), LISTA),
        (ListaModule, "lista", CT, LISTA),
        (ListaModule, "lista", MRI, LISTA),
        (ModlModule, "modl", CT, {"widths": [8, 8], "rounds": 2}),
        (ModlModule, "modl", MRI, PAPER_MODL),
    ],
)
def test_custom_trainer_improves_held_out_psnr(
    ct_directory, module, name, task, settings, compute_mean_psnr
):
    torch.manual_seed(0)
    data, method = create_data_module(task, ct_directory), build_method(name, task, settings).eval()
    method.fit(data.sample_fit_examples(torch.device("cpu")), seed=0)
    held_out = [batch.measure() for batch in data.test_dataloader()]
    initial_psnr = compute_mean_psnr(method, held_out)
    trainer = Trainer(
        max_steps=60, logger=False, enable_checkpointing=False, devices=1, **TRAINER_OPTIONS
    )
    lightning_module = module(
        method, Recipe(learning_rate=0.02, pretraining="single_round", pretraining_share=0.3)
    )
    trainer.fit(lightning_module, datamodule=data)
    (scores,) = trainer.test(lightning_module, datamodule=data, verbose=False)
    assert scores["test/psnr"] > initial_psnr + 0.3


@pytest.mark.parametrize(
    ("task", "config"),
    [
        (SuperResolution(), {"name": "vdsr", "depth": 3, "width": 8}),
        (SuperResolution(), {"name": "lista", **LISTA}),
        (CT, {"name": "modl", "widths": [8], "rounds": 2}),
        (MRI, {"name": "modl", "widths": [8], "rounds": 2}),
    ],
)
def test_mixed_precision_matches_float32_score(
    ct_directory, tmp_path, compute_mean_psnr, task, config
):
    data, scores = create_data_module(task, ct_directory), []
    for precision in ("32-true", "bf16-mixed"):
        options = {"enable_progress_bar": False, "precision": precision}
        plan = TrainingPlan.from_config(config | {"recipe": {"steps": 12}}, task, options, 0)
        method = train_method(plan, data, tmp_path / precision).cpu()
        scores.append(
            compute_mean_psnr(method, [batch.measure() for batch in data.test_dataloader()])
        )
    assert 0 < abs(scores[1] - scores[0]) < 0.1


def train_lista(data_directory, output_directory, steps=60, **data_options):
    task = SuperResolution()
    config = {"name": "lista", **LISTA, "recipe": {"steps": steps}}
    return train_method(
        TrainingPlan.from_config(config, task, TRAINER_OPTIONS, 0),
        create_data_module(task, data_directory, **data_options),
        output_directory,
    )


def test_resumed_run_matches_uninterrupted_run(ct_directory, tmp_path, monkeypatch):
    uninterrupted = train_lista(ct_directory, tmp_path / "unbroken")
    original_step, steps_taken = ListaModule.training_step, []

    def fail_once(self, batch):
        steps_taken.append(self.global_step)
        if len(steps_taken) == 31:
            raise MemoryError
        return original_step(self, batch)

    monkeypatch.setattr(ListaModule, "training_step", fail_once)
    with pytest.raises(MemoryError):
        train_lista(ct_directory, tmp_path / "broken")
    assert not (tmp_path / "broken" / "model.ckpt").exists()
    resumed = train_lista(ct_directory, tmp_path / "broken")
    assert steps_taken == [*range(31), *range(20, 60)]
    torch.testing.assert_close(resumed.state_dict(), uninterrupted.state_dict())


def test_workers_do_not_change_the_result(ct_directory, tmp_path):
    without_workers, with_workers = (
        train_lista(ct_directory, tmp_path / str(n), steps=5, workers=n) for n in (0, 1)
    )
    torch.testing.assert_close(with_workers.state_dict(), without_workers.state_dict())


def test_logs_losses_metrics_images_and_atoms(ct_directory, tmp_path):
    train_lista(ct_directory, tmp_path / "run", steps=5)
    tags = EventAccumulator(str(tmp_path / "run" / "tensorboard")).Reload().Tags()
    assert {"train/loss", "validation/psnr", "validation/ssim"} <= set(tags["scalars"])
    assert {tag.split("/")[0] for tag in tags["images"]} == {
        "atoms",
        "direct_reconstruction_target",
        "error_direct_reconstruction",
    }


def test_rejects_resume_with_different_settings(ct_directory, tmp_path):
    train_lista(ct_directory, tmp_path / "run", steps=2)
    with pytest.raises(InputError, match=r"method.recipe.steps=2, not 3"):
        train_lista(ct_directory, tmp_path / "run", steps=3)


def test_nan_loss_raises_and_writes_no_checkpoint(ct_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(
        Recipe, "compute_image_loss", lambda self, image, target: image.sum() * torch.nan
    )
    with pytest.raises(InputError, match="became nan"):
        train_lista(ct_directory, tmp_path / "run")
    assert not (tmp_path / "run" / "model.ckpt").exists()


def test_muon_handles_underflowing_gradient_norm():
    weight = torch.nn.Parameter(torch.ones(4, 9))
    weight.grad = torch.full((4, 9), 1e-25)
    Muon([{"params": [weight], "lr": 0.02, "weight_decay": 0.0}]).step()
    torch.testing.assert_close(weight.data, torch.ones(4, 9))
