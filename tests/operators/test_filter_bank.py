import numpy as np
import pytest
import pywt
import torch
from scipy.fft import dctn

from ddl_torch.operators.filter_bank import (
    FilterBank,
    create_cosine_filters,
    create_wavelet_filters,
)


@pytest.mark.parametrize("name", ["haar", "db2"])
def test_wavelet_bands_match_pywavelets(name):
    # Zero padding makes PyWavelets' periodic borders match our truncated ones, up to a shift.
    image = np.pad(np.random.default_rng(0).random((9, 7)), ((11, 12), (12, 13)))
    bank = FilterBank((1, 32, 32), create_wavelet_filters(name), 2)
    actual = bank(torch.from_numpy(image)[None, None])[0, :, 0].flatten(1).abs().sort().values
    _, *levels = pywt.swtn(image, name, 2, norm=True, trim_approx=True)
    expected = [level[band].ravel() for level in levels[::-1] for band in ("da", "ad", "dd")]
    np.testing.assert_allclose(actual, np.sort(np.abs(expected)), atol=1e-12)


def test_cosine_bands_match_block_dct():
    volume = np.random.default_rng(0).random((4, 6, 5))
    bands = FilterBank((1, 4, 6, 5), create_cosine_filters(3))(torch.from_numpy(volume)[None, None])
    expected = dctn(volume[1:4, 3:6, 0:3], norm="ortho").T.ravel()[1:] / np.sqrt(27)
    np.testing.assert_allclose(bands[0, :, 0, 1, 3, 0], expected, atol=1e-12)


@pytest.mark.parametrize("shape", [(1, 13, 11), (2, 3, 12, 10), (1, 10, 11, 10), (1, 2, 3)])
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_adjoint_is_exact_and_norm_is_bounded_by_one(shape, dtype):
    bank, generator = (
        FilterBank(shape, create_wavelet_filters("db2"), 2),
        torch.Generator().manual_seed(0),
    )
    x = torch.randn(2, *shape, dtype=dtype, generator=generator)
    y = torch.randn(2, *bank.range_shape, dtype=dtype, generator=generator)
    torch.testing.assert_close((bank(x).conj() * y).sum(), (x.conj() * bank.adjoint(y)).sum())
    assert bank.norm(10) <= 1
