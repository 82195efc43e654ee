"""Properties that every operator must have."""

import pickle
from functools import partial

import pytest
import torch

from ddl_torch.operators import (
    Blur,
    ConeBeam,
    FanBeam,
    Gradient,
    Identity,
    Mask,
    Operator,
    ParallelBeam,
    Patches,
    Projector,
    Reshape,
    Resize,
    Sense,
)
from ddl_torch.operators.filter_bank import FilterBank, create_wavelet_filters

SIZE, BATCH_SIZE = (9, 7), 3
GEOMETRY_FIELDS = {"size": SIZE, "angles": [0.1, 2.0, 0.9, 4.4], "detectors": 13, "pixel_mm": 0.8}
FAN_FIELDS = {**GEOMETRY_FIELDS, "source_to_axis_mm": 20, "source_to_detector_mm": 31}


def draw_normal(*shape, dtype=torch.float64, seed=0):
    return torch.randn(*shape, dtype=dtype, generator=torch.Generator().manual_seed(seed))


def create_sense(mask_shape, sets=1):
    return Sense(
        draw_normal(1, sets, 3, *SIZE, dtype=torch.complex128), draw_normal(*mask_shape) > 0
    )


def wrap_functions(forward, adjoint=None, dtype=torch.float64):
    return Operator.from_functions(forward, adjoint, domain_shape=(1, *SIZE), dtype=dtype)


def create_blur():
    return Blur(SIZE, draw_normal(4, 3))


OPERATORS = {
    "shrink": lambda: Resize(SIZE, (4, 3)),
    "enlarge": lambda: Resize(SIZE, (22, 17), channels=2),
    "resize_3d": lambda: Resize((4, 5, 3), (3, 7, 2)),
    "identity": lambda: Identity((1, *SIZE)),
    "mask": lambda: Mask(draw_normal(1, 1, *SIZE) > 0),
    "blur": lambda: Blur(SIZE, draw_normal(4, 3), channels=2),
    "blur_wider_than_the_image": lambda: Blur(SIZE, draw_normal(5, 24)),
    "patches": lambda: Patches((2, *SIZE), patch=4, stride=2),
    "blocks": lambda: Patches((1, 4, *SIZE), patch=(2, 3, 4), stride=(1, 2, 3)),
    "gradient": lambda: Gradient((1, *SIZE)),
    "gradient_3d": lambda: Gradient((2, 3, 4, 5)),
    "wavelet": lambda: FilterBank((1, *SIZE), create_wavelet_filters("haar"), 2),
    "parallel": lambda: Projector(ParallelBeam(**GEOMETRY_FIELDS, offset_mm=0.4)),
    "fan": lambda: Projector(FanBeam(**FAN_FIELDS)),
    "cone": lambda: Projector(ConeBeam(**FAN_FIELDS, slices=4, detector_rows=5, row_offset_mm=0.3)),
    "sense_columns": lambda: create_sense((SIZE[1],)),
    "sense_rows": lambda: create_sense((SIZE[0], 1)),
    "sense_2d_two_sets": lambda: create_sense(SIZE, sets=2),
    "reshape": lambda: Reshape((1, *SIZE), (21, 3)),
    "functions": lambda: wrap_functions(
        partial(torch.roll, shifts=2, dims=2), partial(torch.roll, shifts=-2, dims=2)
    ),
    "functions_autograd": lambda: wrap_functions(partial(torch.cumsum, dim=3)),
    "functions_complex": lambda: wrap_functions(torch.fft.fft2, dtype=torch.complex128),
    "adjoint": lambda: Gradient((1, *SIZE)).H,
    "composition": lambda: Resize(SIZE, (4, 3)) @ create_blur(),
    "composition_complex": lambda: create_sense(SIZE) @ create_blur(),
    "sum": lambda: create_blur() + Identity((1, *SIZE)),
    "multiple": lambda: -2 * create_blur(),
    "multiple_complex": lambda: (1 - 2j) * create_blur(),
}


@pytest.fixture(params=OPERATORS)
def operator_case(request):
    operator = OPERATORS[request.param]()
    is_complex = request.param.startswith("sense") or request.param.endswith("complex")
    dtype = torch.complex128 if is_complex else torch.float64
    x = draw_normal(BATCH_SIZE, *operator.domain_shape, dtype=dtype, seed=1)
    return operator, x, draw_normal(BATCH_SIZE, *operator.range_shape, dtype=dtype, seed=2)


def test_adjoint_preserves_inner_products(operator_case):
    operator, x, y = operator_case
    left, right = (y.conj() * operator(x)).sum(), (operator.adjoint(y).conj() * x).sum()
    assert abs(left - right) < 1e-10 * abs(left)


def test_normal_is_adjoint_of_forward(operator_case):
    operator, x, _ = operator_case
    torch.testing.assert_close(operator.normal(x), operator.adjoint(operator(x)))


def test_gradients_match_finite_differences(operator_case):
    operator, x, y = operator_case
    for function, point in ((operator, x), (operator.normal, x), (operator.adjoint, y)):
        assert torch.autograd.gradcheck(function, point[:1].requires_grad_(), fast_mode=True)


def test_backward_stores_no_tensor(operator_case):
    operator, x, _ = operator_case
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda packed: packed):
        assert operator(x.requires_grad_()).requires_grad
    assert saved == []


def test_pickle_round_trip_after_use(operator_case):
    operator, x, _ = operator_case
    expected = operator.normal(x)
    torch.testing.assert_close(pickle.loads(pickle.dumps(operator)).normal(x), expected)


def test_items_are_independent_and_input_is_unmodified(operator_case):
    operator, x, y = operator_case
    for function, point in ((operator, x), (operator.normal, x), (operator.adjoint, y)):
        original = point.clone()
        torch.testing.assert_close(function(point)[1:2], function(point[1:2]))
        assert torch.equal(point, original)


def test_norm_is_the_largest_singular_value(operator_case):
    operator, x, _ = operator_case
    basis = torch.eye(x[0].numel(), dtype=x.dtype).reshape(-1, *operator.domain_shape)
    expected = torch.linalg.matrix_norm(operator(basis).flatten(1), 2)
    assert operator.norm(steps=300) == pytest.approx(float(expected), rel=0.01)


def test_use_under_inference_mode_does_not_break_later_training(operator_case):
    operator, x, _ = operator_case
    single_precision = x.to(torch.complex64 if x.is_complex() else torch.float32)
    with torch.inference_mode():
        operator.normal(single_precision)
    result = operator.normal(single_precision.requires_grad_())
    result.abs().sum().backward()
    assert result.dtype == single_precision.dtype
    assert single_precision.grad.isfinite().all()


def test_rejects_wrong_shape(operator_case):
    operator, x, _ = operator_case
    with pytest.raises(ValueError, match="expects"):
        operator(x[..., 1:])


def test_repr_is_one_short_line_with_both_shapes(operator_case):
    operator, _, _ = operator_case
    assert repr(operator).endswith(f"({operator.domain_shape} -> {operator.range_shape})")
    assert len(repr(operator)) < 60


def test_to_returns_an_equivalent_operator(operator_case):
    operator, x, _ = operator_case
    torch.testing.assert_close(operator.to("cpu")(x), operator(x))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_cuda_agrees_with_the_cpu(operator_case):
    operator, x, _ = operator_case
    torch.testing.assert_close(operator.to("cuda").normal(x.cuda()).cpu(), operator.normal(x))
