import pickle

import pytest
import torch

from ddl_torch.operators.sense import Sense
from tests.operators.test_fourier import build_dft_matrix

HEIGHT, WIDTH = 7, 6


def draw_normal(*shape, dtype=torch.complex128):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(sum(shape)))


def draw_mask(*shape):
    return draw_normal(*shape, dtype=torch.float32) > 0


MASKS = {
    "columns": torch.arange(WIDTH) % 4 == 1,
    "rows": (torch.arange(HEIGHT) % 3 == 1)[:, None],
    "columns in full": (torch.arange(WIDTH) % 4 == 1).float().repeat(HEIGHT, 1),
    "rows in full": (torch.arange(HEIGHT) % 3 == 1).long()[:, None].repeat(1, WIDTH),
    "rows for each item": draw_mask(2, 1, HEIGHT, 1),
    "points for each item": draw_mask(2, 1, HEIGHT, WIDTH),
    "everything": torch.tensor(True),
    "nothing": torch.zeros(HEIGHT, WIDTH),
}


@pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
@pytest.mark.parametrize(("map_batch", "sets"), [(1, 1), (2, 2)])
def test_forward_adjoint_and_normal_match_dft_matrices(mask, map_batch, sets):
    maps, x = draw_normal(map_batch, sets, 3, HEIGHT, WIDTH), draw_normal(2, sets, HEIGHT, WIDTH)
    rows, columns = build_dft_matrix(HEIGHT), build_dft_matrix(WIDTH)

    def adjoint(y):
        return torch.einsum("bschw,bchw->bshw", maps.conj(), rows.mH @ (mask * y) @ columns.mH)

    kspace = mask * (rows @ torch.einsum("bschw,bshw->bchw", maps, x) @ columns)
    operator, y = Sense(maps, mask), draw_normal(2, 3, HEIGHT, WIDTH)
    torch.testing.assert_close(operator(x), kspace)
    torch.testing.assert_close(operator.adjoint(y), adjoint(y))
    torch.testing.assert_close(operator.normal(x), adjoint(kspace))


@pytest.mark.parametrize("size", [1, 2, 9, 16, 32, 46, 60, 109, 175, 288])
@pytest.mark.parametrize("axis", [-2, -1])
@pytest.mark.parametrize("mask_width", [1, 37])
def test_normal_matches_torch_fft_for_every_radix(size, axis, mask_width, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    maps, x = draw_normal(2, 2, size, 37), draw_normal(2, 1, size, 37)
    mask = draw_mask(2, 1, size, mask_width)
    maps, mask, x = (t.transpose(-2, axis) for t in (maps, mask, x))
    operator = Sense(maps, mask)
    torch.testing.assert_close(operator.normal(x), operator.adjoint(operator(x)))


@pytest.mark.parametrize("name", ["columns", "points for each item"])
def test_pickle_round_trip_after_use(name):
    operator, x = (
        Sense(draw_normal(1, 2, HEIGHT, WIDTH), MASKS[name]),
        draw_normal(2, 1, HEIGHT, WIDTH),
    )
    expected = operator.normal(x)
    assert torch.equal(pickle.loads(pickle.dumps(operator)).normal(x), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64, torch.complex128])
@pytest.mark.parametrize("name", ["rows", "points for each item"])
def test_results_are_complex_with_input_precision(dtype, name):
    operator = Sense(draw_normal(1, 3, HEIGHT, WIDTH).conj(), MASKS[name].double())
    x = draw_normal(2, 1, HEIGHT, WIDTH, dtype=dtype).conj()
    assert operator(x).dtype == dtype.to_complex()
    torch.testing.assert_close(operator.normal(x), operator.adjoint(operator(x)))


@pytest.mark.parametrize("method", ["forward", "adjoint", "normal"])
def test_gradients_reach_the_maps(method):
    def apply(maps, x):
        return getattr(Sense(maps, torch.tensor([1, 0, 1])), method)(x)

    maps, x = draw_normal(1, 2, 2, 3), draw_normal(1, 2 if method == "adjoint" else 1, 2, 3)
    assert torch.autograd.gradcheck(apply, (maps.requires_grad_(), x.requires_grad_()))


def test_gradients_after_first_use_in_inference_mode():
    operator, x = (
        Sense(draw_normal(1, 2, HEIGHT, WIDTH), MASKS["rows"]),
        draw_normal(1, 1, HEIGHT, WIDTH),
    )
    with torch.inference_mode():
        operator.normal(x)
    assert torch.autograd.gradcheck(operator.normal, x.requires_grad_(), fast_mode=True)


def test_fully_sampled_norm_equals_max_coil_gain():
    maps = draw_normal(2, 4, HEIGHT, WIDTH)
    maps *= torch.tensor([1, 3]).view(2, 1, 1, 1) / maps.norm(dim=1, keepdim=True)
    assert Sense(maps, MASKS["everything"]).norm() == pytest.approx(3)


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (torch.ones(HEIGHT), "does not broadcast"),
        (torch.ones(2, HEIGHT, WIDTH), "does not broadcast"),
        (torch.ones(3, 1, 1, WIDTH), "does not broadcast"),
        (torch.full((WIDTH,), 0.5), "zeros and ones"),
    ],
)
def test_rejects_invalid_mask(mask, message):
    with pytest.raises(ValueError, match=message):
        Sense(draw_normal(2, 2, HEIGHT, WIDTH), mask)
