"""The Triton kernels against the Numba ones: on a GPU, or else in Triton's interpreter."""

import math
import os
import subprocess
import sys

import pytest
import torch

from ddl_torch.operators import ConeBeam, FanBeam, ParallelBeam, Projector, projector
from ddl_torch.sparse import omp, omp_coder
from tests.helpers.sparse_problems import create_random_problem

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
GEOMETRY_FIELDS = {"size": (11, 14), "angles": [0.3, 0.0, math.pi / 4, 2.0, 4.1], "detectors": 19}
FAN_FIELDS = GEOMETRY_FIELDS | {
    "offset_mm": -1.5,
    "source_to_axis_mm": 30,
    "source_to_detector_mm": 50,
}
SMALL_FAN_FIELDS = FAN_FIELDS | {
    "size": (4, 5),
    "angles": [0.3, 2.0],
    "pixel_mm": 3,
    "detectors": 9,
}
CONE = ConeBeam(
    **SMALL_FAN_FIELDS, slices=9, slice_mm=2.5, detector_rows=35, row_mm=1.2, row_offset_mm=2
)

# The interpreter computes with NumPy, also in lanes that are masked out.
pytestmark = pytest.mark.filterwarnings("ignore:::triton.runtime.interpreter")


@pytest.fixture
def run_with_triton(monkeypatch):
    """Return a function that calls a function of tensors with the kernels that CUDA selects."""
    # The interpreter of Triton 3.6 cannot run a loop under NumPy 2.4.
    pytest.importorskip("triton", None if DEVICE == "cuda" else "3.8")

    def call_function(function, *tensors):
        with monkeypatch.context() as patch:
            patch.setattr(omp_coder, "has_cpu_kernels", lambda _: False)
            patch.setattr(omp_coder, "run_omp_torch", None)
            for module in (projector, omp_coder):
                patch.setattr(module, "has_triton", lambda _: True)
            patch.setattr(projector, "_select_backend", projector._select_backend.__wrapped__)
            return function(*(tensor.to(DEVICE) for tensor in tensors))

    return call_function


@pytest.mark.parametrize(
    ("geometry", "batch_size", "dtype"),
    [
        (ParallelBeam(**GEOMETRY_FIELDS), 1, torch.float32),
        (FanBeam(**FAN_FIELDS), 3, torch.float64),
        (FanBeam(**FAN_FIELDS), 17, torch.float32),
        (CONE, 2, torch.float32),
        (CONE, 1, torch.float64),
    ],
)
def test_cuda_projectors_agree_with_the_cpu(run_with_triton, geometry, batch_size, dtype):
    operator, generator = Projector(geometry), torch.Generator().manual_seed(0)
    for apply, shape in (
        (operator.forward, operator.domain_shape),
        (operator.adjoint, operator.range_shape),
    ):
        inputs = torch.randn(batch_size, *shape, dtype=dtype, generator=generator)
        expected = apply(inputs)
        error = (run_with_triton(apply, inputs).cpu() - expected).norm() / expected.norm()
        assert error < (1e-5 if dtype == torch.float32 else 1e-8)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("recursive", [False, True])
@pytest.mark.parametrize("masked", [False, True])
def test_cuda_omp_matches_cpu(run_with_triton, masked, recursive, dtype):
    signals, atoms = create_random_problem(count=21, atom_count=300, dtype=dtype)
    known = torch.rand(signals.shape, generator=torch.Generator().manual_seed(1)) < 0.8
    signals[0], signals[1], atoms[5] = 0, 3 * atoms[290], 0

    def encode_signals(signals, atoms, known, tolerances):
        options = {"tolerance": tolerances, "mask": known if masked else None}
        return omp(signals, atoms, 5, order_recursive=recursive, **options)

    inputs = signals, atoms * torch.linspace(1, 2, 300)[:, None], known, torch.linspace(0, 4, 21)
    codes, expected = run_with_triton(encode_signals, *inputs), encode_signals(*inputs)
    assert (expected.values != 0).sum(1).unique().tolist() == [0, 1, 2, 3, 4, 5]
    torch.testing.assert_close(codes.dense(300).cpu(), expected.dense(300), atol=1e-4, rtol=0)


def test_cuda_omp_isolates_non_finite_signals(run_with_triton):
    signals, atoms = create_random_problem(count=9, dtype=torch.float32)
    signals[3, 0], signals[7, 1] = torch.nan, torch.inf
    fit = run_with_triton(lambda x, d: omp(x, d, 3).synthesise(d), signals, atoms)
    assert fit.isnan().any(1).nonzero().tolist() == [[3], [7]]


def compile_kernels_for_h100():
    import triton
    from triton.backends.compiler import GPUTarget

    from ddl_torch.operators._kernels import cone_triton, joseph_triton
    from ddl_torch.sparse._kernels import omp_triton

    pointer_types = dict.fromkeys(["entries", "starts", "steps", "indices"], "*i64") | {
        "mask": "*i1"
    }
    pointer_types |= dict.fromkeys(
        ["lengths", "rises", "rise_steps", "heights", "obliquity"], "*fp64"
    )
    sizes = {"FLOOR": 1e-6, "ROWS": 8, "ATOMS": 256, "ENTRIES": 64, "SLOTS": 8}
    cases = [
        (omp_triton._omp_step_kernel, sizes | overrides)
        for overrides in ({}, {"squared_distances": None, "mask": None})
    ]
    for common_constants in ({"BITS": 31, "ADJOINT": adjoint} for adjoint in (False, True)):
        cases += [(joseph_triton._joseph_kernel, common_constants | {"RAYS": 32, "LANES": 16})]
        cases += [(cone_triton._cone_kernel, common_constants | {"SHEETS": 8, "HEIGHTS": 32})]
    for kernel, constants in cases:
        signature = {
            name: "i32" if annotation is triton.language.int32 else pointer_types.get(name, "*fp32")
            for name, annotation in kernel.fn.__annotations__.items()
            if name != "return"
        } | dict.fromkeys(constants, "constexpr")
        source = triton.compiler.ASTSource(kernel, signature, constants)
        assert triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["cubin"]


def test_triton_kernels_compile(tmp_path, pytestconfig):
    """The interpreter accepts code that the compiler rejects, and a process can use only one."""
    pytest.importorskip("triton")
    code = "import tests.integration.test_devices as module; module.compile_kernels_for_h100()"
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    subprocess.run(
        [sys.executable, "-c", code], cwd=pytestconfig.rootpath, env=environment, check=True
    )
