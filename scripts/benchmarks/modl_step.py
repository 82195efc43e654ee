"""One training step of MoDL against deepinv's, with the same denoiser, rounds and CG steps.

Both differentiate CG implicitly. deepinv's tolerance is zero, so that it takes every step too.
"""

import resource
import warnings

from harness import measure_min_seconds, parse_threads, print_table, run_in_subprocess

COIL_COUNT, SIZE, ITERATION_COUNT = 12, (256, 232), 5
WIDTHS = {"unet": [32, 48, 64], "cnn": [64] * 4}  # our default, and the paper's
CASES = [("unet", "regular", 10), ("unet", "regular", 30), ("unet", "poisson", 10)]
CASES += [("cnn", "regular", 10)]

TimeAndMemory = tuple[float, float]


def create_problem(mask: str) -> tuple:
    import torch

    from ddl_torch.data.phantoms import generate_phantom
    from ddl_torch.operators import resize
    from ddl_torch.tasks import Mri, Seed

    image = resize(torch.from_numpy(generate_phantom(0))[:1, None], SIZE)
    task = Mri(coils=COIL_COUNT, mask=mask)
    return task, *task.simulate(image, torch.ones(1), [Seed("0")]).normalise_intensity()


def time_training_step(model: object, loss: object) -> TimeAndMemory:
    """Return the time of one optimiser step in seconds, and the peak memory in GB."""
    import torch

    optimiser = torch.optim.Adam(model.parameters(), 1e-4)

    def run_step() -> None:
        optimiser.zero_grad()
        loss().backward()
        optimiser.step()

    return measure_min_seconds(run_step, 2), resource.getrusage(
        resource.RUSAGE_SELF
    ).ru_maxrss / 2**20


def benchmark_ours(denoiser: str, mask: str, cg_steps: int) -> TimeAndMemory:
    from ddl_torch.methods import build_method

    task, measurement, target = create_problem(mask)
    settings = {"denoiser": denoiser, "widths": WIDTHS[denoiser], "start": "adjoint"}
    settings |= {"admm": False, "first_level": 1, "last_level": 1, "prior_weight": 0.05}
    model = build_method("modl", task, settings | {"rounds": ITERATION_COUNT, "cg_steps": cg_steps})
    return time_training_step(model, lambda: (model(measurement) - target).abs().square().mean())


def benchmark_deepinv(denoiser: str, mask: str, cg_steps: int) -> TimeAndMemory:
    import deepinv

    from ddl_torch.methods.layout import complex_to_channels
    from ddl_torch.networks import PlainCnn, UNet

    warnings.simplefilter("ignore")
    _, measurement, target = create_problem(mask)
    sampled, maps = measurement.operator.mask.float(), measurement.operator.maps[:, 0]
    physics = deepinv.physics.MultiCoilMRI(mask=sampled, coil_maps=maps)
    physics.set_ls_solver("CG", max_iter=cg_steps, tol=0)
    network = (UNet if denoiser == "unet" else PlainCnn)(2, WIDTHS[denoiser])
    model = deepinv.models.MoDL(network, num_iter=ITERATION_COUNT)
    data = complex_to_channels(measurement.data[:, None])
    return time_training_step(
        model, lambda: (model(data, physics) - complex_to_channels(target)).square().mean()
    )


def main() -> None:
    threads, rows = parse_threads(), []
    for case in CASES:
        (our_seconds, memory), (peer_seconds, peer_memory) = (
            run_in_subprocess(benchmark, *case, threads=threads)
            for benchmark in (benchmark_ours, benchmark_deepinv)
        )
        rows.append(
            {
                "case": "{}, {} mask, {} CG steps".format(*case),
                "ours": f"{our_seconds:.2f} s, {memory:.2f} GB",
                "deepinv": f"{peer_seconds:.2f} s, {peer_memory:.2f} GB",
                "ratio": f"{peer_seconds / our_seconds:.1f}x",
            }
        )
    print_table(rows)


if __name__ == "__main__":
    main()
