import pytest
import torch

from ddl_torch.operators.fourier import centred_fft, centred_ifft, crop_or_pad


def build_dft_matrix(size):
    positions = torch.arange(size, dtype=torch.float64) - size // 2
    return torch.exp(-2j * torch.pi * positions.outer(positions) / size) / size**0.5


@pytest.mark.parametrize("size", [5, 6, 7])
def test_centred_impulse_has_flat_real_kspace(size):
    impulse = torch.zeros(size, size)
    impulse[size // 2, size // 2] = size
    torch.testing.assert_close(centred_fft(impulse), torch.ones(size, size, dtype=torch.complex64))


@pytest.mark.parametrize("shape", [(5, 6), (8, 7), (1, 3)])
def test_transforms_equal_explicit_matrices(shape):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(2, *shape, dtype=torch.complex128, generator=generator)
    rows, columns = map(build_dft_matrix, shape)
    torch.testing.assert_close(centred_fft(x), rows @ x @ columns)
    torch.testing.assert_close(centred_ifft(x), rows.conj() @ x @ columns.conj())
    torch.testing.assert_close(centred_fft(x, dims=(-2,)), rows @ x)


@pytest.mark.parametrize("old_shape", [(5, 6), (6, 7)])
@pytest.mark.parametrize("new_shape", [(2, 3), (9, 10), (3, 9), (8, 4)])
def test_crop_and_pad_keep_the_central_index(old_shape, new_shape):
    def create_impulse(height, width):
        x = torch.zeros(2, height, width, dtype=torch.complex64)
        x[:, height // 2, width // 2] = 1j
        return x

    assert torch.equal(
        crop_or_pad(create_impulse(*old_shape), new_shape), create_impulse(*new_shape)
    )


def test_only_the_last_axes_are_resized():
    assert crop_or_pad(torch.tensor([[1, 2, 3]]), (6,)).tolist() == [[0, 0, 1, 2, 3, 0]]
