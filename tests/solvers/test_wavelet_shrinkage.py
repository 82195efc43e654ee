from itertools import product

import numpy as np
import pywt
import torch

from ddl_torch.solvers.wavelet_shrinkage import shrink_with_cycle_spinning


def test_cycle_spinning_matches_pywavelets_mean_over_shifts():
    image = torch.randn(16, 12, dtype=torch.complex128, generator=torch.Generator().manual_seed(0))
    results = []
    for shift in product(range(4), repeat=2):
        low_pass, *levels = pywt.wavedec2(np.roll(image, shift, (0, 1)), "haar", "periodization", 2)
        pairs = zip(levels, (0.3, 0.6), strict=True)
        thresholded = [
            [pywt.threshold(band, threshold) for band in bands] for bands, threshold in pairs
        ]
        restored = pywt.waverec2([low_pass, *thresholded], "haar", "periodization")
        results.append(np.roll(restored, np.negative(shift), (0, 1)))
    np.testing.assert_allclose(
        shrink_with_cycle_spinning(image, torch.tensor(0.6), 2), np.mean(results, 0), 1e-6
    )
