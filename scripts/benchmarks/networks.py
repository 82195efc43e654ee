"""VDSR, the U-Net and MoDL beside plain eager torch with the same weights, and data loading.

The plain versions are written from torch's functions alone, in its default layout. A training step
is the loss, its gradients and Adam. Plain MoDL differentiates CG implicitly, as ours does.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from typing import Any

import torch
from harness import measure_min_seconds, parse_threads, print_table, run_in_subprocess
from torch import Tensor, fft, nn
from torch.nn import functional

import ddl_torch
from ddl_torch.data import DataSettings, TrainingBatches
from ddl_torch.data.phantoms import generate_phantom
from ddl_torch.methods import build_method
from ddl_torch.networks import VdsrNet
from ddl_torch.operators import resize
from ddl_torch.tasks import Denoise, FewViewCt, Mri, MriMeasurement, Seed, SuperResolution
from ddl_torch.training import Recipe, ReconstructionModule, ScanDataModule

Row = dict[str, object]
NOISE_SIGMA, ITERATION_COUNT, CG_STEPS = torch.tensor(0.05), 5, 5


def apply_conv(layer: nn.Conv2d, x: Tensor) -> Tensor:
    return functional.conv2d(x, layer.weight, layer.bias, layer.stride, layer.padding)


def sharpen_images(x: Tensor, gain: float | Tensor) -> Tensor:
    return x + gain * (x - functional.avg_pool2d(functional.pad(x, (1,) * 4, "replicate"), 3, 1))


def run_plain_vdsr(network: VdsrNet, images: Tensor) -> Tensor:
    *layers, last = list(network.layers)[::2]
    x = sharpen_images(images, network.detail_gain)
    for layer in layers:
        x = apply_conv(layer, x).relu_()
    return images + apply_conv(last, x) / (1 + network.detail_gain)


def run_plain_unet(network: Any, images: Tensor, sigma: Tensor) -> Tensor:
    def apply_block(module: Any, x: Tensor) -> Tensor:
        return x + apply_conv(module.second, apply_conv(module.first, x).relu_())

    def run_level(x: Tensor, depth: int) -> Tensor:
        x = apply_block(network.encoders[depth], x)
        if depth < len(network.downs):
            x = x + network.ups[depth](run_level(apply_conv(network.downs[depth], x), depth + 1))
        return apply_block(network.decoders[depth], x)

    x = apply_conv(network.head, functional.pixel_unshuffle(sharpen_images(images, 0.2 / sigma), 2))
    return images + sigma * functional.pixel_shuffle(apply_conv(network.tail, run_level(x, 0)), 2)


def run_plain_modl(model: Any, measurement: MriMeasurement) -> Tensor:
    maps, mask = measurement.operator.maps[:, 0], measurement.operator.mask

    def apply_centred(transform: Callable[..., Tensor], x: Tensor) -> Tensor:
        return fft.fftshift(transform(fft.ifftshift(x, (2, 3)), norm="ortho"), (2, 3))

    def apply_adjoint(y: Tensor) -> Tensor:
        return (maps.conj() * apply_centred(fft.ifft2, mask * y)).sum(1, keepdim=True)

    def apply_system(x: Tensor, weight: Tensor) -> Tensor:
        return apply_adjoint(apply_centred(fft.fft2, maps * x)) + weight * x

    @torch.no_grad()
    def solve_cg(b: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        p = r = b - apply_system(x, weight)
        for _ in range(CG_STEPS):
            q, squared_residual_norm = apply_system(p, weight), r.norm() ** 2
            step_size = squared_residual_norm / (p.conj() * q).sum().real
            x, r = x + step_size * p, r - step_size * q
            p = r + r.norm() ** 2 / squared_residual_norm * p
        return x

    image = adjoint_image = apply_adjoint(measurement.data)
    for iteration in range(ITERATION_COUNT):
        sigma_factor, weight = model.compute_schedule(measurement, iteration)
        planes = torch.cat([image.real, image.imag], 1)
        planes = run_plain_unet(model.denoiser, planes, sigma_factor * measurement.effective_sigma)
        denoised = measurement.project_to_support(torch.complex(*planes.split(1, 1)))
        image = solve_cg(adjoint_image + weight * denoised, denoised, weight)
        if torch.is_grad_enabled():
            residual = adjoint_image + weight * denoised - apply_system(image, weight)
            residual.register_hook(lambda g, weight=weight: solve_cg(g, g / weight, weight))
            image = image + (residual - residual.detach())
    return image


def create_phantom_batch(batch: int, *size: int) -> Tensor:
    return resize(torch.from_numpy(generate_phantom(0))[:1, None], size).repeat(batch, 1, 1, 1)


def perturb_weights(model: nn.Module) -> Any:
    """Add noise to the kernels, because zero-initialised last layers would hide any difference."""
    for weight in (weight for weight in model.parameters() if weight.ndim == 4):
        weight.data += 0.003 * torch.randn_like(weight)
    return model


def iterate_cases() -> Iterator[
    tuple[str, nn.Module, Callable[[], Tensor], Callable[[], Tensor], Tensor]
]:
    small_vdsr, unet = ddl_torch.load("sr-vdsr").network, ddl_torch.load("denoise-unet").network
    paper_vdsr = perturb_weights(VdsrNet(20, 64, bias=True, detail_gain=0))
    for name, network, shapes in [
        ("sr-vdsr", small_vdsr, [(16, 48, 48), (1, 301, 277)]),
        ("VDSR, 20 x 64", paper_vdsr, [(16, 41, 41), (1, 301, 277)]),
        ("denoise-unet", unet, [(16, 48, 48), (1, 296, 280), (1, 512, 512)]),
    ]:
        for shape in shapes:
            clean = create_phantom_batch(*shape)
            inputs = [
                clean + NOISE_SIGMA * torch.randn_like(clean),
                *[NOISE_SIGMA] * (network is unet),
            ]
            plain = partial(run_plain_unet if network is unet else run_plain_vdsr, network, *inputs)
            yield (
                f"{name}, {' x '.join(map(str, shape))}",
                network,
                partial(network, *inputs),
                plain,
                clean,
            )
    for mask in ("regular", "poisson"):
        task = Mri(coils=12, mask=mask)
        example = task.simulate(create_phantom_batch(1, 256, 232), torch.ones(1), [Seed("0")])
        measurement, clean = example.normalise_intensity()
        settings = {"start": "adjoint", "rounds": ITERATION_COUNT, "cg_steps": CG_STEPS}
        settings |= {"admm": False, "first_level": 1, "last_level": 1, "prior_weight": 0.05}
        model = perturb_weights(build_method("modl", task, settings))
        ours, plain = partial(model, measurement), partial(run_plain_modl, model, measurement)
        yield f"MoDL, 12 x 256 x 232, {mask} mask", model, ours, plain, clean


def run_training_step(
    forward: Callable[[], Tensor], clean: Tensor, optimiser: torch.optim.Optimizer
) -> None:
    optimiser.zero_grad()
    (forward() - clean).abs().square().mean().backward()
    optimiser.step()


def benchmark_networks() -> list[Row]:
    rows = []
    for name, model, *implementations, clean in iterate_cases():
        with torch.no_grad():
            errors = [(forward() - clean).norm() for forward in implementations]
            inference_seconds = [measure_min_seconds(forward) for forward in implementations]
        optimiser = torch.optim.Adam(model.requires_grad_().parameters(), 0)
        training_seconds = [
            measure_min_seconds(partial(run_training_step, forward, clean, optimiser), 3)
            for forward in implementations
        ]
        row: Row = {"case": name, "dB apart": float(20 * (errors[0] / errors[1]).log10().abs())}
        for phase, (ours, plain) in (
            ("inference", inference_seconds),
            ("training", training_seconds),
        ):
            row |= {f"{phase} (ms)": 1e3 * ours, f"{phase} ratio": plain / ours}
        rows.append(row)
    return rows


def benchmark_loading() -> list[Row]:
    """Time batch loading of phantoms, which use the same slice store as a user's scans."""
    rows = []
    for name, task, settings, batch_size in [
        ("sr-vdsr", SuperResolution(), DataSettings(crop=48, shrink=0.25), 16),
        ("sr-lista", SuperResolution(), DataSettings(crop=48, shrink=0.25), 16),
        ("denoise-unet", Denoise(), DataSettings(crop=48, shrink=0.25), 16),
        ("ct-modl", FewViewCt(), DataSettings(crop=None, rotation_deg=45, zoom=0.2), 1),
        ("mri-modl", Mri(), DataSettings(crop=None, gamma=0.4), 1),
    ]:
        subjects, batch_indices = ScanDataModule(task, settings).split.train, count()
        batches = TrainingBatches(subjects, task, settings, batch_size, 0)
        module = ReconstructionModule(ddl_torch.load(name).requires_grad_())
        optimiser = Recipe(learning_rate=1e-9).build_optimiser(module.method)

        def train_once(
            module: ReconstructionModule = module,
            optimiser: Any = optimiser,
            batch: Any = batches[0],
        ) -> None:
            optimiser.zero_grad()
            module.compute_loss(batch).backward()
            optimiser.step()

        load_seconds = (
            measure_min_seconds(lambda b=batches, n=batch_indices: [b[next(n)] for _ in range(10)])
            / 10
        )
        total_seconds = load_seconds + measure_min_seconds(train_once, 3)
        rows.append(
            {
                "case": name,
                "step (ms)": 1e3 * total_seconds,
                "loading (%)": 100 * load_seconds / total_seconds,
            }
        )
    return rows


if __name__ == "__main__":
    for table in (benchmark_networks, benchmark_loading):
        print_table(run_in_subprocess(table, threads=parse_threads()))
