"""The CT tasks and their methods, from `simulate` and `train` to `infer`."""

import csv
from pathlib import Path

import nibabel
import numpy as np
import pytest
import torch

from ddl_torch.data.phantoms import simulate_mr_contrast

SMALL_DICTIONARY_SETTINGS = {
    "atoms": 32,
    "patch": 4,
    "stride": 2,
    "rounds": 2,
    "training_patches": 3000,
}
SMALL_DATA_OVERRIDES = (
    "data.fit_megapixels=0.03",
    "data.validation_slices=2",
    "data.test_slices_per_subject=2",
)


def load_volume(path):
    return np.asarray(nibabel.load(path).dataobj).T


def compute_rmse(path, truth):
    return np.sqrt(np.mean((load_volume(path) - truth) ** 2))


def read_psnr_by_method(directory):
    rows = csv.DictReader(Path(directory, "summary.csv").read_text().splitlines())
    return {row["method"]: float(row["psnr"]) for row in rows}


def format_small_overrides(name, **extra_settings):
    return [
        f"+settings.{name}.{key}={value}"
        for key, value in (SMALL_DICTIONARY_SETTINGS | extra_settings).items()
    ]


@pytest.fixture
def hu_volume(create_body_phantom):
    """Twelve slices in HU that vary along the axis, so that a flipped volume is detected."""
    blend_weights = torch.linspace(0, 1, 12).view(-1, 1, 1)
    volume = torch.lerp(
        create_body_phantom((48, 48), 1)[0], create_body_phantom((48, 48), 2)[0], blend_weights
    )
    return 2000 * torch.nn.functional.avg_pool2d(volume, 3, 1, 1).numpy() - 1000


@pytest.mark.parametrize(
    ("task", "settings", "method", "max_rmse_hu"),
    [
        ("ct_limited_angle", ["arc=150"], "art_tv", 45),
        ("ct_low_dose", ["photons=1e6"], "fbp", 30),
        ("ct_low_dose", ["photons=1e6", "beam=parallel"], "fourier", 30),
        ("ct_from_mri", ["views=16"], "tv", 45),
    ],
)
def test_simulate_and_infer_round_trip_preserves_hu_and_grid(
    ddl, write_nifti, hu_volume, task, settings, method, max_rmse_hu
):
    write_nifti(Path("ct.nii"), hu_volume, (2.0, 2.0, 3.0))
    assert ddl("simulate", task, "ct.nii", "-o", "scan.npz", "size=48", *settings).status == 0
    assert ddl("infer", method, "scan.npz", "-o", "back.nii").status == 0
    np.testing.assert_allclose(*(nibabel.load(f).affine for f in ("back.nii", "ct.nii")), atol=1e-4)
    assert np.sqrt(np.mean((load_volume("back.nii") - hu_volume)[3:-3] ** 2)) < max_rmse_hu


def test_selected_rows_keep_patient_coordinates(ddl, write_nifti, hu_volume):
    source = nibabel.load(write_nifti(Path("ct.nii"), hu_volume))
    ddl("simulate", "ct_few_view", "ct.nii", "-o", "scan.npz", "size=48")
    ddl("infer", "fbp", "scan.npz", "-o", "part.nii", "--rows", "3::2")
    expected = source.slicer[:, :, 3::2].affine
    np.testing.assert_allclose(nibabel.load("part.nii").affine, expected, atol=1e-4)


def test_rejects_single_slice_cone(ddl, write_nifti, hu_volume):
    write_nifti(Path("ct.nii"), hu_volume[:1])
    result = ddl("simulate", "ct_low_dose", "ct.nii", "-o", "scan.npz")
    assert (result.status, "beam=fan" in result.err) == (2, True)
    assert not Path("scan.npz").exists()


@pytest.mark.parametrize(
    ("task", "name", "extra_settings", "baseline"),
    [
        (["task=ct_few_view", "task.views=8"], "sart_tv_dl", {}, "sart"),
        (["task=ct_limited_angle", "task.arc=90"], "art_tv_tdl", {"artefact_atoms": 8}, "art"),
        (["task=ct_low_dose", "task.slices=8", "task.photons=200"], "volume_pairs", {}, "fbp"),
    ],
)
def test_dual_dictionary_outperforms_baseline_solver(ddl, task, name, extra_settings, baseline):
    methods = f"methods=[{baseline},{name}]"
    result = ddl(
        "compare",
        "folds=1",
        "seeds=1",
        *task,
        "task.size=32",
        methods,
        *format_small_overrides(name, **extra_settings),
        *SMALL_DATA_OVERRIDES,
        "out=run",
    )
    assert result.status == 0, result.err
    assert read_psnr_by_method("run")[name] > read_psnr_by_method("run")[baseline] + 0.3


def test_only_matching_guide_improves_compare_and_infer(ddl, create_body_phantom, write_nifti):
    for subject_index in range(6):
        slices = torch.cat(
            [create_body_phantom((40, 40), 4 * subject_index + index) for index in range(4)]
        )[:, 0].numpy()
        write_nifti(Path(f"pairs/p{subject_index}/ct.nii"), 2000 * slices - 1000)
        write_nifti(Path(f"pairs/p{subject_index}/mr.nii"), 700 * simulate_mr_contrast(slices / 2))
    task = "task=ct_from_mri", "task.size=40", "task.views=4", "data.path=pairs", "data.test=[p0]"
    methods = (
        "methods=[tv,base_ct,guided_pairs]",
        *format_small_overrides("guided_pairs", start_steps=60),
    )
    result = ddl("compare", "folds=1", "seeds=1", *task, *methods, *SMALL_DATA_OVERRIDES, "out=run")
    assert result.status == 0, result.err
    psnr = read_psnr_by_method("run")
    assert psnr["guided_pairs"] > max(psnr["tv"], psnr["guided_pairs (wrong MR)"]) + 2
    assert "above guided_pairs (wrong" not in Path("run/report.html").read_text(encoding="utf-8")
    assert psnr["base_ct"] > psnr["base_ct (wrong MR)"] + 3

    ddl("simulate", "ct_from_mri", "pairs/p0/ct.nii", "-o", "scan.npz", "size=40", "views=4")
    infer = "infer", "run/methods/guided_pairs/model.ckpt", "scan.npz", "-o"
    assert ddl(*infer, "own.nii", "--guide", "pairs/p0/mr.nii").status == 0
    assert ddl(*infer, "other.nii", "--guide", "pairs/p1/mr.nii").status == 0
    truth = load_volume("pairs/p0/ct.nii")
    assert compute_rmse("own.nii", truth) < 0.8 * compute_rmse("other.nii", truth)

    reoriented = nibabel.load("pairs/p0/mr.nii").as_reoriented([[2, -1], [0, 1], [1, -1]])
    nibabel.save(reoriented, "turned.nii")
    assert "reordered" in ddl(*infer, "same.nii", "--guide", "turned.nii").err
    np.testing.assert_allclose(load_volume("same.nii"), load_volume("own.nii"), atol=1)

    write_nifti(Path("short.nii"), load_volume("pairs/p0/mr.nii")[:3])
    for arguments, expected_message in [
        ([*infer, "no.nii"], "--guide"),
        ([*infer, "no.nii", "--guide", "pairs/p0/ct.nii"], "is in HU"),
        ([*infer, "no.nii", "--guide", "short.nii"], "3 slices"),
        ([*infer, "pairs/p0/mr.nii", "--guide", "pairs/p0/mr.nii"], "input"),
        (["infer", "guided_pairs", "scan.npz", "-o", "no.nii"], "train method=guided_pairs"),
        (["infer", "tv", "scan.npz", "-o", "no.nii", "--guide", "pairs/p0/mr.nii"], "--guide"),
    ]:
        result = ddl(*arguments)
        assert (result.status, expected_message in result.err) == (2, True), result.err
    assert not Path("no.nii").exists()


def test_single_subject_with_varying_size_has_no_wrong_guide_control(ddl, hu_volume, write_nifti):
    write_nifti(Path("pairs/p0/ct.nii"), hu_volume)
    write_nifti(Path("pairs/p0/mr.nii"), 700 * simulate_mr_contrast((hu_volume + 1000) / 4000))
    task = "task=ct_from_mri", "task.size=32", "task.vary.size=[24,32]", "data.path=pairs"
    assert (
        ddl(
            "compare",
            "folds=1",
            "seeds=1",
            *task,
            "methods=[base_ct]",
            *SMALL_DATA_OVERRIDES,
            "out=run",
        ).status
        == 0
    )
    assert list(read_psnr_by_method("run")) == ["base_ct"]


def test_rejects_scans_without_registered_mr_image(ddl, ct_directory):
    result = ddl("train", "task=ct_from_mri", "method=guided_pairs", f"data.path={ct_directory}")
    assert (result.status, "needs one MR scan" in result.err) == (2, True)
