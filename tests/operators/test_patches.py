import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from ddl_torch.operators import Gradient, Patches


@given(st.integers(6, 20), st.integers(6, 20), st.integers(1, 6), st.integers(1, 6))
def test_extracting_and_averaging_is_the_identity(height, width, patch, stride):
    image = torch.rand(2, 2, height, width, generator=torch.Generator().manual_seed(0))
    grid = Patches(image.shape[1:], patch, min(stride, patch))
    torch.testing.assert_close(grid.average(grid(image)), image)


def test_patches_are_in_row_major_order():
    image = torch.arange(35.0).reshape(1, 1, 5, 7)
    assert torch.equal(Patches((1, 5, 7), 3, 2)(image)[0, 4], image[0, 0, 2:5, 2:5].flatten())


def test_gradient_matches_zero_padded_numpy_diff():
    image = np.random.default_rng(0).random((5, 7))
    dy, dx = Gradient((1, 5, 7))(torch.from_numpy(image)[None, None])[0, :, 0]
    np.testing.assert_allclose(dy, np.diff(image, axis=0, append=image[-1:]))
    np.testing.assert_allclose(dx, np.diff(image, axis=1, append=image[:, -1:]))


@given(st.tuples(*[st.integers(4, 9)] * 3), st.tuples(*[st.integers(1, 4)] * 3), st.integers(1, 3))
def test_averaging_blocks_recovers_volume(size, block, stride):
    volume = torch.rand(2, 1, *size, generator=torch.Generator().manual_seed(0))
    grid = Patches(volume.shape[1:], block, tuple(min(stride, side) for side in block))
    torch.testing.assert_close(grid.average(grid(volume)), volume)


def test_blocks_match_numpy_sliding_windows():
    volume = np.random.default_rng(0).random((5, 7, 6))
    windows = np.lib.stride_tricks.sliding_window_view(volume, (2, 3, 4))[:, ::2, ::2]
    blocks = Patches((1, 5, 7, 6), (2, 3, 4), (1, 2, 2))(torch.from_numpy(volume)[None, None])
    np.testing.assert_array_equal(blocks[0], windows.reshape(-1, 24))
