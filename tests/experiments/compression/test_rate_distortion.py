import io

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.ndimage import gaussian_filter

from ddl_torch.evaluation.metrics import Scoring
from ddl_torch.evaluation.report.curves import Curves
from ddl_torch.evaluation.report.writing import Section
from ddl_torch.evaluation.results import Result
from ddl_torch.experiments.compression import reference_codecs
from ddl_torch.experiments.compression.rate_distortion import (
    RateDistortionAnalysis,
    SliceCost,
    find_largest_scale,
)
from ddl_torch.experiments.compression.reference_codecs import JPEG_2000, JPEG_LS, Encoding

GREY_LEVELS = 3000


def test_codecs_match_pillow_and_uniform_quantisation_error():
    noise = gaussian_filter(np.random.default_rng(0).normal(size=(151, 130)), 1)
    integers = np.round(1500 + 1000 * noise).astype(np.uint16)
    encodings = list(
        reference_codecs.generate_encodings(
            torch.tensor(integers / GREY_LEVELS)[None, None], GREY_LEVELS, Scoring()
        )
    )
    stream = io.BytesIO()
    Image.fromarray(integers).save(stream, "JPEG2000", irreversible=True, quality_layers=[10])
    error = np.asarray(Image.open(stream), float) - integers
    psnr = reference_codecs.interpolate_psnr(
        [e for e in encodings if e.codec == JPEG_2000], len(stream.getvalue())
    )
    assert psnr == pytest.approx(20 * np.log10(GREY_LEVELS / error.std()), abs=0.7)
    (jpeg_ls,) = (e for e in encodings if (e.codec, e.setting) == (JPEG_LS, 5))
    assert jpeg_ls.psnr == pytest.approx(
        10 * np.log10(GREY_LEVELS**2 / 10), abs=0.1
    )  # (11² - 1) / 12


def test_lossless_size_matches_entropy_of_signed_and_16_bit_noise():
    for bits in (8, 16):
        noise = torch.randint(2**bits, (1, 1, 90, 77), generator=torch.Generator().manual_seed(0))
        byte_count = reference_codecs.count_lossless_bytes((noise - 200) / GREY_LEVELS, GREY_LEVELS)
        assert bits < 8 * byte_count / noise.numel() < bits + 1.5


def test_largest_scale_requires_every_smaller_scale():
    assert find_largest_scale({2: 40.4, 2.1: 36.7, 2.2: 35.1, 2.6: 37.4}, 36.36) == 2.1
    assert find_largest_scale({2: 30}, 36.36) is None


def test_codec_gain_uses_slice_sizes_and_weights_subjects_equally():
    curve = [Encoding(JPEG_2000, 0, 100, 40), Encoding(JPEG_2000, 0, 300, 50)]
    slices = [("a", 100), ("a", 200), ("b", 900)]
    costs = [SliceCost(name, 0, 0, "", {2: 50}, {2: size}, curve) for name, size in slices]
    results = [
        Result(label, rows=[{"subject": name, "psnr": psnr} for name, _ in slices])
        for label, psnr in (("worse", 30), ("better", 36))
    ]
    storage = RateDistortionAnalysis(
        Curves("", "scale", {2: Section("", "sr", results)}), costs, 33
    )
    assert storage.compute_codec_gains(JPEG_2000, "packed") == {2: (42.5 + 50) / 2 - 36}
    assert storage.compute_codec_gains(JPEG_2000, "raw") == {}
    assert (storage.find_scale_limits("worse"), storage.find_scale_limits("better")) == (
        (None, None),
        (2, 2),
    )
