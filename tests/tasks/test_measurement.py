"""`Measurement.from_operator`, and what all measurements share."""

import doctest
import inspect

import numpy as np
import pytest
import torch

from ddl_torch.errors import InputError
from ddl_torch.operators import Blur, Identity, Mask, Operator, ParallelBeam, Resize, gaussian_psf
from ddl_torch.tasks import CtMeasurement, Measurement

SIZE = (96, 80)
IDENTITY = Identity((1, *SIZE))


def add_noise(data, sigma):
    generator = torch.Generator().manual_seed(7)
    return data + sigma * torch.randn(data.shape, dtype=data.dtype, generator=generator)


@pytest.mark.parametrize(
    "operator",
    [
        IDENTITY,
        Blur(SIZE, gaussian_psf(1.0)),
        Resize(SIZE, (64, 54)),
        Operator.from_functions(torch.fft.fft2, domain_shape=(1, *SIZE)),
    ],
    ids=repr,
)
def test_estimates_noise_and_scale_of_each_item(create_body_phantom, operator):
    images = torch.cat([create_body_phantom(SIZE), 100 * create_body_phantom(SIZE, seed=1)])
    peaks = images.amax((1, 2, 3), keepdim=True)
    sigma = 0.03 * peaks * operator.norm()
    measurement = Measurement.from_operator(add_noise(operator(images), sigma), operator)
    torch.testing.assert_close(measurement.noise, sigma, rtol=0.2, atol=0)
    torch.testing.assert_close(measurement.scale, peaks, rtol=0.2, atol=0)


def test_operator_norm_bounds_largest_singular_value():
    matrix = add_noise(torch.zeros(50, 144), 3.0)
    operator = Operator.from_functions(lambda x: x.flatten(1) @ matrix.T, domain_shape=(1, 12, 12))
    norm = Measurement.from_operator(torch.ones(50), operator).data_term.norm
    assert 1 <= norm / torch.linalg.matrix_norm(matrix, 2) <= 1.06


def test_direct_image_interpolates_unmeasured_pixels():
    ramp = torch.linspace(0, 1, 17).expand(1, 1, 8, 17)
    operator = Operator.from_functions(lambda x: x[..., ::4], domain_shape=(1, 8, 17))
    image = Measurement.from_operator(operator(ramp), operator, 0).reconstruct_direct()
    torch.testing.assert_close(image, ramp, rtol=0, atol=0.01)


def test_numpy_array_without_batch_axis_equals_tensor_batch(create_body_phantom):
    counts = (1000 * create_body_phantom(SIZE)).round()
    array = counts.numpy()[0].astype(">u2")[:, ::-1]
    actual = Measurement.from_operator(array, IDENTITY, np.float32(2))
    expected = Measurement.from_operator(counts.flip(2), IDENTITY, torch.tensor([2.0]))
    for name in ("data", "scale", "noise"):
        assert torch.equal(getattr(actual, name), getattr(expected, name))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.ones(SIZE), IDENTITY), r"data must have .*\(1, 96, 80\).*got \(96, 80\)"),
        ((np.ones((1, *SIZE), bool), IDENTITY), "data must have a real or complex dtype, got bool"),
        ((np.full((1, *SIZE), np.nan), IDENTITY), "data must be finite, got 7680 NaN"),
        ((np.ones((1, *SIZE), complex), Blur(SIZE, torch.ones(2, 2))), "data .* got torch.complex"),
        ((np.ones((1, *SIZE)), Mask(torch.ones(3, 1, *SIZE))), "batch size 3, got 1"),
        ((np.ones(SIZE), torch.neg), "operator must be an Operator, got builtin"),
        ((np.ones(SIZE), Identity(SIZE)), r"operator.domain_shape must be .*got \(96, 80\)"),
        ((np.ones((1, *SIZE)), 0 * IDENTITY), "operator must have a positive, finite norm, got 0"),
        ((np.ones((1, *SIZE)), IDENTITY, -1), "noise_sigma must be .* got -1"),
        ((np.ones((1, *SIZE)), IDENTITY, [1, 2]), r"noise_sigma .* each of 1 items, got \[1, 2\]"),
    ],
)
def test_rejects_invalid_arguments(arguments, message):
    with pytest.raises(InputError, match=message):
        Measurement.from_operator(*arguments)


def test_rejects_data_on_another_device():
    operator = Operator.from_functions(torch.neg, domain_shape=(1, *SIZE))
    with pytest.raises(InputError, match=r"data .* device cpu, got meta"):
        Measurement.from_operator(torch.ones(1, *SIZE, device="meta"), operator)


@pytest.fixture
def ct_measurement():
    geometry = ParallelBeam((8, 8), np.linspace(0, 3, 10), 12)
    return CtMeasurement.from_sinogram(torch.ones(2, 1, 10, 12), geometry, water_per_mm=0.02)


def test_to_moves_fields_of_a_subclass_and_keeps_the_original(ct_measurement):
    moved = ct_measurement.to("meta")
    assert all(tensor.is_meta for tensor in (moved.data, moved.scale, moved.noise, moved.unit))
    assert ct_measurement.data.is_cpu


def test_repr_of_a_subclass_prints_no_tensor(ct_measurement):
    assert repr(ct_measurement) == (
        "CtMeasurement(data=(2, 1, 10, 12) float32 on cpu, "
        "operator=Projector((1, 8, 8) -> (1, 10, 12)), scale=0.04, noise=0)"
    )


def test_docstring_examples():
    result = doctest.testmod(inspect.getmodule(Measurement))
    assert result.attempted
    assert not result.failed
