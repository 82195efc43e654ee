import numpy as np
import pytest
import torch
from scipy import ndimage

from ddl_torch.operators import Blur, gaussian_psf

SIZE = (13, 9)
RNG = np.random.default_rng(0)
IMAGE = RNG.random(SIZE)
PSFS = {
    "odd": RNG.random((3, 5)),
    "even": RNG.random((4, 2)),
    "signed": RNG.normal(size=(3, 3)),
    "shift": np.eye(1, 15, 0).reshape(3, 5),
    "wider_than_the_image": RNG.random((1, 14)),
}


def blur_image(psf):
    return Blur(SIZE, torch.as_tensor(psf))(torch.from_numpy(IMAGE)[None, None])[0, 0]


@pytest.mark.parametrize("name", PSFS)
def test_matches_scipy_convolution_with_reflected_borders(name):
    expected = ndimage.convolve(IMAGE, PSFS[name], mode="reflect")
    np.testing.assert_allclose(blur_image(PSFS[name]), expected, atol=1e-12)


def test_gaussian_matches_scipy_and_has_unit_norm():
    np.testing.assert_allclose(blur_image(gaussian_psf(1.5)), ndimage.gaussian_filter(IMAGE, 1.5))
    assert Blur(SIZE, gaussian_psf(1.5)).compute_norm_bound() == pytest.approx(1)


@pytest.mark.parametrize("name", PSFS)
def test_norm_bound_bounds_largest_singular_value(name):
    operator = Blur(SIZE, torch.from_numpy(PSFS[name]))
    matrix = operator(torch.eye(IMAGE.size).double().reshape(-1, 1, *SIZE)).flatten(1)
    assert 1 - 1e-12 < operator.compute_norm_bound() / np.linalg.norm(matrix, 2) < 2
