"""On a CUDA GPU: projectors against ASTRA's, OMP against our CPU kernel, and mixed precision.

ASTRA gets tensors that are already on the GPU, and the faster of two variants: slice by slice in
2D, or a whole parallel-beam batch as one 3D scan. Its back-projections are not adjoints, so only
the projections are compared.
"""

import argparse
import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from harness import print_table
from omp import SPARSITY, learn_atoms, sample_photograph_patches
from projector import FAN_BIN, SOURCE_TO_AXIS, SOURCE_TO_DETECTOR
from torch import Tensor

from ddl_torch.data import DataSettings
from ddl_torch.methods import Method, build_method, load_model
from ddl_torch.operators import ConeBeam, FanBeam, Geometry, ParallelBeam, Projector
from ddl_torch.sparse import PreparedAtoms, omp, omp_coder
from ddl_torch.tasks import FewViewCt, SuperResolution
from ddl_torch.training import Recipe, ReconstructionModule, ScanDataModule

Row = dict[str, object]
# Beam, side, views and batch.
SCANS = [
    ("parallel", 256, 60, 16),
    ("parallel", 512, 180, 1),
    ("parallel", 512, 180, 16),
    ("parallel", 512, 180, 64),
    ("fan", 256, 60, 16),
    ("fan", 512, 180, 16),
    ("cone", 256, 180, 1),
]


def measure_milliseconds(function: Callable[[], object], repeats: int = 7) -> float:
    """Return the median wall time until the GPU is idle, after two warm-up calls."""
    durations = []
    for _ in range(2 + repeats):
        torch.cuda.synchronize()
        start = time.perf_counter()
        function()
        torch.cuda.synchronize()
        durations.append(1e3 * (time.perf_counter() - start))
    return median(durations[2:])


def create_geometry(beam: str, size: int, views: int) -> Geometry:
    angles = np.linspace(0, np.pi if beam == "parallel" else 2 * np.pi, views, endpoint=False)
    grid: dict[str, Any] = {"size": (size, size), "angles": angles, "detectors": 3 * size // 2}
    if beam == "parallel":
        return ParallelBeam(**grid)
    grid |= {"detector_mm": FAN_BIN, "source_to_axis_mm": SOURCE_TO_AXIS * size}
    grid |= {"source_to_detector_mm": SOURCE_TO_DETECTOR * size}
    if beam == "fan":
        return FanBeam(**grid)
    return ConeBeam(**grid, slices=size, detector_rows=3 * size // 2, row_mm=FAN_BIN)


def iterate_astra_variants(geometry: Geometry, images: Tensor) -> Iterator[Callable[[], Tensor]]:
    """Yield functions that project, back-project, and return the projections in our layout."""
    import astra

    angles, bins, result = np.array(geometry.angles), geometry.detectors, torch.empty_like(images)
    distances = []
    if is_fan := isinstance(geometry, FanBeam):
        distances = [geometry.source_to_axis_mm]
        distances += [geometry.source_to_detector_mm - geometry.source_to_axis_mm]

    def build_3d_variant(kind: str, rows: int, volume: Tensor) -> Callable[[], Tensor]:
        pitch = [geometry.detector_mm] * 2
        scan = astra.create_proj_geom(kind, *pitch, rows, bins, angles, *distances)
        grid = astra.create_vol_geom(*geometry.size, len(volume))
        projector = astra.create_projector("cuda3d", scan, grid)
        data = images.new_empty(rows, len(angles), bins)
        volume = volume.flip(1).contiguous()  # in 3D, its rows run upwards

        def project_volume() -> Tensor:
            astra.projector3d.direct_FP(projector, volume, out=data)
            astra.projector3d.direct_BP(projector, data, out=result.view_as(volume))
            return data.transpose(0, 1) if kind == "cone" else data

        return project_volume

    if isinstance(geometry, ConeBeam):
        yield build_3d_variant("cone", geometry.detector_rows, images[0, 0])
        return
    if not is_fan:
        yield build_3d_variant("parallel3d", len(images), images[:, 0])
    kind = "fanflat" if is_fan else "parallel"
    scan = astra.create_proj_geom(kind, geometry.detector_mm, bins, angles, *distances)
    projector = astra.create_projector("cuda", scan, astra.create_vol_geom(*geometry.size))
    sinograms = images.new_zeros(len(images), len(angles), bins)

    def project_by_slice() -> Tensor:
        for image, sinogram, out in zip(images[:, 0], sinograms, result[:, 0], strict=True):
            astra.projector.direct_FP(projector, image, out=sinogram)
            astra.projector.direct_BP(projector, sinogram, out=out)
        return sinograms

    yield project_by_slice


def benchmark_projectors() -> Iterator[Row]:
    for beam, size, views, batch in SCANS:
        projector = Projector(create_geometry(beam, size, views))
        images = torch.rand(batch, *projector.domain_shape, device="cuda")
        data, our_ms = projector(images), measure_milliseconds(partial(projector.normal, images))
        timed_variants = [
            (measure_milliseconds(variant), variant)
            for variant in iterate_astra_variants(projector.geometry, images)
        ]
        astra_ms, variant = min(timed_variants, key=lambda timed: timed[0])
        yield {
            "case": f"{beam}, {batch} x {size}{'³' if beam == 'cone' else '²'}, {views} views",
            "ours (ms)": our_ms,
            "of which projection": measure_milliseconds(partial(projector, images)),
            "ASTRA (ms)": astra_ms,
            "ratio": astra_ms / our_ms,
            "difference": float((variant().reshape(data.shape) - data).norm() / data.norm()),
        }


def benchmark_omp() -> Iterator[Row]:
    patches, core_count = sample_photograph_patches(), os.cpu_count() or 1
    signals = torch.from_numpy(patches)
    for atom_count in (256, 1024):
        atoms = torch.from_numpy(learn_atoms(patches, atom_count))
        on_cpu, on_gpu = (
            partial(omp, signals.to(device), PreparedAtoms(atoms), SPARSITY)
            for device in ("cpu", "cuda")
        )
        cuda_ms = measure_milliseconds(on_gpu)
        row: Row = {
            "case": f"{len(signals):,} patches, {SPARSITY} of {atom_count}",
            "CUDA (ms)": cuda_ms,
        }
        with patch.object(omp_coder, "has_triton", lambda _: False):
            row["without Triton"] = measure_milliseconds(on_gpu)
        for threads in (1, core_count):
            torch.set_num_threads(threads)
            cpu_ms = measure_milliseconds(on_cpu, repeats=3)
            row |= {f"CPU x {threads} (ms)": cpu_ms, f"ratio to {threads}": cpu_ms / cuda_ms}
        fits = on_gpu().synthesise(atoms.cuda()).cpu(), on_cpu().synthesise(atoms)
        residual, expected = (float((signals - fit).norm()) for fit in fits)
        yield row | {"residual's excess": residual / expected - 1}


def run_training_step(method: Method, batch: Any, *, mixed: bool, optimiser: Any) -> None:
    with torch.autocast("cuda", torch.bfloat16, enabled=mixed):
        loss = ReconstructionModule(method).compute_loss(batch)
    loss.backward()
    optimiser.step()
    optimiser.zero_grad()


def benchmark_precisions() -> Iterator[Row]:
    sr, paper_settings = SuperResolution(), {"depth": 20, "width": 64, "bias": True, "cg_steps": 0}
    cases = [
        ("sr-vdsr", load_model("sr-vdsr"), sr, 48, 16, "muon"),
        ("sr-lista", load_model("sr-lista"), sr, 128, 64, "muon"),
        ("ct-modl", load_model("ct-modl"), FewViewCt(), None, 8, "muon"),
        ("20 x 64 VDSR", build_method("vdsr", sr, paper_settings), sr, 48, 64, "sgd"),
        ("20 x 64 VDSR", build_method("vdsr", sr, paper_settings), sr, 128, 64, "sgd"),
    ]
    for name, method, task, crop, batch_size, optimiser_name in cases:
        data = ScanDataModule(task, DataSettings(crop=crop), batch_size=batch_size)
        batch = next(iter(data.train_dataloader())).to(torch.device("cuda"))
        optimiser = Recipe(optimiser=optimiser_name, learning_rate=1e-6).build_optimiser(
            method.cuda().requires_grad_()
        )
        row: Row = {"case": f"{name}, {batch_size} x {crop or task.size}²"}
        for label, tf32 in (("float32", False), ("TF32", True), ("bf16", True)):
            step = partial(
                run_training_step, method, batch, mixed=label == "bf16", optimiser=optimiser
            )
            torch.backends.cudnn.allow_tf32 = tf32
            torch.cuda.reset_peak_memory_stats()
            row[f"{label} (ms)"] = measure_milliseconds(step)
            row[f"{label} (GB)"] = torch.cuda.max_memory_allocated() / 1e9
        yield row


if __name__ == "__main__":
    tables = {
        "projectors": benchmark_projectors,
        "pursuits": benchmark_omp,
        "precisions": benchmark_precisions,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=tables)
    only = parser.parse_args().only
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    for name in [only] if only else tables:
        print_table(list(tables[name]()))
