import math

import pytest
import torch
from skimage.metrics import normalized_root_mse, structural_similarity

from ddl_torch.evaluation.evaluate import Case, evaluate_method, is_still_improving
from ddl_torch.evaluation.metrics import Scoring
from ddl_torch.evaluation.resource_usage import measure_peak_bytes
from ddl_torch.methods import load_model
from ddl_torch.tasks import FewViewCt, Mri, Seed


def test_psnr_is_computed_per_item(create_body_phantom):
    target = create_body_phantom().expand(2, -1, -1, -1)
    psnr = Scoring()(target + torch.tensor([0.1, 0.001]).reshape(2, 1, 1, 1), target)["psnr"]
    assert psnr.tolist() == pytest.approx([20, 60], abs=0.01)


def test_scores_match_scikit_image_with_hot_pixel(create_body_phantom):
    target = create_body_phantom()
    image = target + 0.1 * torch.randn(target.shape, generator=torch.Generator().manual_seed(0))
    image[0, 0, 9, 9] = 30
    scores, planes = Scoring()(image, target), [x[0, 0].double().numpy() for x in (target, image)]
    options = {"data_range": 1, "gaussian_weights": True, "use_sample_covariance": False}
    assert float(scores["ssim"]) == pytest.approx(structural_similarity(*planes, **options), 1e-3)
    assert float(scores["nrmse"]) == pytest.approx(normalized_root_mse(*planes), 1e-4)


def test_complex_images_are_scored_by_magnitude_and_shapes_must_match(create_body_phantom):
    assert Scoring()(1j * create_body_phantom(), create_body_phantom())["nrmse"] == 0
    with pytest.raises(ValueError, match="cannot score"):
        Scoring()(create_body_phantom(), create_body_phantom()[..., :1])


def test_body_mask_includes_cavities_and_excludes_air_and_couch():
    target = torch.zeros(1, 1, 200, 200)
    target[..., 40:140, 50:150] = 0.5
    target[..., 60:100, 70:130] = 0.05  # a lung
    target[..., 170:172, 20:180] = 0.7  # the couch
    image = target + 0.3
    image[..., 40:140, 50:150] -= 0.3
    image[..., 60:100, 70:130] += 0.1
    expected = -10 * math.log10(0.1**2 * 40 * 60 / 100**2)
    assert float(Scoring()(image, target, "ct")["body_psnr"]) == pytest.approx(expected, abs=0.01)


def test_peak_memory_counts_simultaneous_allocations():
    def allocate_tensors():
        retained = torch.ones(1_000_000)
        for _ in range(5):
            torch.ones(500_000)
        return retained

    assert measure_peak_bytes(allocate_tensors, torch.device("cpu")) == pytest.approx(6e6, rel=0.01)


@pytest.mark.parametrize(
    ("scores", "improving"),
    [
        ([30, 32, 33, 33.5, 33.8, 34], True),
        ([30, 33, 34, 34, 34.02, 34.05], False),
        ([30, 34, 33, 33, 33.5, 33.9], False),
        ([30], True),
        ([], False),
    ],
)
def test_detects_unconverged_validation_curve(scores, improving):
    curve = [[100 * (index + 1), score] for index, score in enumerate(scores)]
    assert is_still_improving(curve) == improving


@pytest.mark.parametrize(("task", "name"), [(FewViewCt(size=32), "ct-modl"), (Mri(), "dictionary")])
def test_warm_start_matches_standalone_score_and_runs_once(
    task, name, create_body_phantom, monkeypatch
):
    example = task.simulate(
        task.prepare_images(create_body_phantom((64, 64))), torch.tensor([200.0]), [Seed("a")]
    )
    method, case = load_model(name), Case("S", 0, 0, example, shown=False)
    solver = method.build_warm_start_method(task.family)
    standalone_psnr = float(Scoring().psnr(solver(example.measurement), example.target))
    monkeypatch.setattr(type(solver), "compute_solution", None)
    (row,) = evaluate_method(name, method, [case], Scoring(), warm_up=False).rows
    assert row["warm_start_psnr"] == pytest.approx(standalone_psnr, abs=0.01)
    assert 0 < row["warm_start_seconds"] < row["seconds"]
