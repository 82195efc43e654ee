"""Winograd's convolution against torch's direct one, in double precision."""

from pathlib import Path

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch.autograd import forward_ad
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from ddl_torch.networks import UNet, VdsrNet
from ddl_torch.networks._kernels.winograd import Winograd
from ddl_torch.networks.layers import Convolution

image_sizes, channel_counts = st.integers(1, 23), st.sampled_from([1, 3, 16, 18, 32, 48, 70])


def convolve_directly(images, weight, bias, skip, rectify):
    result = functional.conv2d(images.relu() if rectify else images, weight, bias, padding=1)
    return result if skip is None else result + skip


def is_close(actual, expected):
    return (actual - expected).norm() <= 2e-5 * expected.norm() + 1e-6


@given(
    st.integers(1, 3),
    channel_counts,
    channel_counts,
    image_sizes,
    image_sizes,
    st.tuples(*[st.booleans()] * 4),
)
@example(1, 32, 32, 70, 131, (True, True, True, False))
def test_values_and_gradients_match_direct_convolution(
    batch, inputs, outputs, rows, columns, flags
):
    has_bias, has_skip, rectify, frozen = flags
    torch.manual_seed(0)
    images, weight = torch.randn(batch, inputs, rows, columns), torch.randn(outputs, inputs, 3, 3)
    skip, output_gradient = torch.randn(2, batch, outputs, rows, columns)
    arguments = [
        images,
        weight,
        torch.randn(outputs) if has_bias else None,
        skip if has_skip else None,
    ]
    results = []
    for function, dtype in ((Winograd.apply, torch.float32), (convolve_directly, torch.float64)):
        cast_arguments = [
            x if x is None else x.to(dtype, copy=True).requires_grad_() for x in arguments
        ]
        cast_arguments[1].requires_grad_(not frozen)
        result = function(*cast_arguments, rectify)
        leaves = [x for x in cast_arguments if x is not None and x.requires_grad]
        results.append([result, *torch.autograd.grad(result, leaves, output_gradient.to(dtype))])
    assert all(map(is_close, *results, strict=True))


def compute_second_derivative(layer, images):
    (gradient,) = torch.autograd.grad(layer(images).square().sum(), images, create_graph=True)
    return torch.autograd.grad(gradient.square().sum(), images)[0]


def compute_forward_derivative(layer, images):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(layer(forward_ad.make_dual(images, images.cos()))).tangent


def compute_jacobian(layer, images):
    return torch.autograd.functional.jacobian(
        lambda x: layer(x).sum((2, 3)), images, vectorize=True
    )


def compute_checkpointed_gradient(layer, images):
    result = checkpoint(layer, images, use_reentrant=False)
    return torch.autograd.grad(result.square().sum(), images)[0]


def apply_with_float64_default(layer, images):
    torch.set_default_dtype(torch.float64)
    try:
        return layer(images)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    "operation",
    [
        *(
            compute_second_derivative,
            compute_forward_derivative,
            compute_jacobian,
            compute_checkpointed_gradient,
            apply_with_float64_default,
        ),
        lambda layer, images: torch.func.grad(lambda x: layer(x).square().sum())(images),
        lambda layer, images: torch.func.vmap(layer)(images[None]),
        lambda layer, images: torch.inference_mode()(layer)(images.mT[..., ::2]),
        lambda layer, images: layer(images[:0]),
    ],
)
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")  # as torch loads its forward rules
def test_supports_autograd_modes_and_transforms(operation):
    layer, images = Convolution(3, 5), torch.randn(2, 3, 30, 28, requires_grad=True)
    actual = operation(lambda x: layer(x, rectify=True), images)
    assert is_close(
        actual,
        operation(lambda x: convolve_directly(x, layer.weight, layer.bias, None, True), images),
    )


@pytest.mark.parametrize("skip", [torch.ones(5, 1, 1), torch.ones(2, 5, 30, 28).double()])
def test_skip_follows_torch_broadcasting_and_promotion(skip):
    layer, images = Convolution(3, 5), torch.randn(2, 3, 30, 28)
    assert is_close(
        layer(images, skip=skip), convolve_directly(images, layer.weight, layer.bias, skip, False)
    )


def test_result_is_independent_of_thread_count(set_thread_count):
    layer, images, results = Convolution(20, 40), torch.randn(2, 20, 37, 29, requires_grad=True), []
    for thread_count in (1, 3):
        set_thread_count(thread_count)
        result = layer(images, rectify=True)
        results.append(
            [result, *torch.autograd.grad(result.square().sum(), [images, layer.weight])]
        )
    assert all(map(is_close, *results, strict=True))


@pytest.mark.parametrize("channels", [1, 5, 32])
def test_nan_does_not_spread_across_batch(channels):
    images = torch.randn(3, channels, 24, 20)
    images[1, 0, 0, 0] = images[1, -1, -1, -1] = torch.nan
    result = Convolution(channels, 7)(images, rectify=True)
    assert result.isnan().flatten(1).any(1).tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("network", "extra_arguments"),
    [(VdsrNet(4, 16, bias=True, detail_gain=3), ()), (UNet(1, [16, 20]), (torch.tensor(0.1),))],
)
def test_networks_use_kernel_and_remain_exportable(network, extra_arguments, monkeypatch):
    torch.manual_seed(0)
    for parameter in network.parameters():
        parameter.data.normal_(0, 0.1)
    images, calls, original_apply = torch.rand(1, 1, 101, 93), [], Winograd.apply
    monkeypatch.setattr(
        Winograd, "apply", lambda *arguments: calls.append(1) or original_apply(*arguments)
    )
    exported = torch.export.export(network, (images, *extra_arguments)).module()(
        images, *extra_arguments
    )
    assert not calls
    assert is_close(network(images, *extra_arguments), exported)
    assert calls


@pytest.mark.skipif(not Path("/proc/self/task").is_dir(), reason="needs Linux's /proc")
def test_workers_start_no_nested_threads(set_thread_count):
    set_thread_count(7)
    initial_thread_count = len(list(Path("/proc/self/task").iterdir()))
    Convolution(64, 64)(torch.randn(1, 64, 64, 64)).sum().backward()
    assert len(list(Path("/proc/self/task").iterdir())) - initial_thread_count <= 3 * 7
