import numpy as np
import pytest
import torch
from PIL import Image

from ddl_torch.operators import Resize, resize


def compute_centroid(image):
    """Compute the centroid along each axis, as a fraction of the extent."""
    profiles = image[0, 0].sum(1), image[0, 0].sum(0)
    return [float(p @ (torch.arange(len(p)) + 0.5) / len(p) / p.sum()) for p in profiles]


@pytest.mark.parametrize("scale", [2, 2.4, 3, 1 / 2, 1 / 2.4, 1 / 3])
def test_preserves_constants_and_centroids(scale):
    y, x = torch.meshgrid(torch.arange(61.0), torch.arange(47.0), indexing="ij")
    blob = torch.exp(-((y - 25) ** 2 + (x - 27) ** 2) / 40)[None, None]
    size = round(61 * scale), round(47 * scale)
    torch.testing.assert_close(resize(torch.ones_like(blob), size), torch.ones(1, 1, *size))
    assert compute_centroid(resize(blob, size)) == pytest.approx(compute_centroid(blob), abs=2e-4)


@pytest.mark.parametrize("size", [(25, 19), (150, 113)])
def test_interior_matches_pillow(size):
    image = np.random.default_rng(0).random((61, 47), np.float32)
    expected = np.asarray(Image.fromarray(image).resize(size[::-1], Image.Resampling.BICUBIC))
    actual = resize(torch.from_numpy(image)[None, None], size)[0, 0].numpy()
    np.testing.assert_allclose(actual[6:-6, 6:-6], expected[6:-6, 6:-6], atol=1e-5)


def test_borders_are_mirrored_as_in_matlab():
    # Keys' weights at 1/4 are (-3, 29, 111, -9) / 128, on the mirrored samples (2, 1, 1, 2).
    enlarged = Resize((4,), (8,))(torch.tensor([[[1.0, 2.0, 3.0, 4.0]]]))
    assert float(enlarged[0, 0, 0]) == pytest.approx((-3 * 2 + 29 + 111 - 9 * 2) / 128)
