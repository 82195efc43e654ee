"""End-to-end TV reconstructions against deepinv's FISTA on the CPU, at equal error.

Each side projects one phantom with its own parallel projector, adds the same white noise,
starts from its own FBP and clips at zero. The error to reach is 2% above the lowest that both can,
and each side takes the weight that reaches it soonest. Times leave out set-up and operator norms.
"""

from collections.abc import Callable
from typing import Any

from harness import measure_min_seconds, parse_threads, print_table, run_in_subprocess
from numpy.typing import NDArray

Array = NDArray[Any]

# Size, views, target.
CASES = [(128, 30, 10), (256, 60, 10)]
# The noise sigma is a fraction of the largest line integral.
NOISE_FRACTION, ERROR_MARGIN, MAX_STEP_COUNT = 0.002, 1.02, 80

# Steps, error and weight.
Trial = tuple[int, float, float]
# A function that searches the settings, and one that returns the RMSE at a weight and step count.
Implementation = tuple[Callable[[], list[Trial]], Callable[[float, int], float]]


def create_phantom(size: int) -> Array:
    import torch

    from ddl_torch.data.phantoms import generate_phantom
    from ddl_torch.operators import resize

    return (
        resize(torch.from_numpy(generate_phantom(0))[2:3, None], (size, size)).clamp(min=0).numpy()
    )


def add_noise(clean: Any) -> Any:
    import torch

    torch.manual_seed(0)
    return clean + NOISE_FRACTION * clean.max() * torch.randn_like(clean)


def search_settings(implementation: Callable[..., Implementation], *case: Any) -> list[Trial]:
    return implementation(*case)[0]()


def time_trial(implementation: Callable[..., Implementation], trial: Trial, *case: Any) -> float:
    compute_rmse = implementation(*case)[1]
    return measure_min_seconds(lambda: compute_rmse(trial[2], trial[0]), repeats=2)


def build_ddl_torch_solver(image: Array, views: int) -> Implementation:
    import torch

    from ddl_torch.methods import build_method
    from ddl_torch.operators import Projector
    from ddl_torch.tasks import CtMeasurement, FewViewCt

    truth = torch.from_numpy(image)
    geometry = FewViewCt(size=image.shape[-1], views=views, beam="parallel").create_geometry()
    sinogram = add_noise(Projector(geometry)(truth))

    def compute_rmse(weight: float, steps: int) -> float:
        method = build_method("tv", settings={"weight": weight, "steps": steps})
        result = method(CtMeasurement.from_sinogram(sinogram, geometry, 0.5))
        return float((result - truth).square().mean().sqrt())

    weights, counts = (0.09, 0.13, 0.16, 0.2, 0.3), (6, 8, 10, 12, 15, 20, 30, 45, MAX_STEP_COUNT)
    return lambda: [(n, compute_rmse(w, n), w) for w in weights for n in counts], compute_rmse


def build_deepinv_solver(image: Array, views: int) -> Implementation:
    import deepinv
    import torch

    truth = torch.from_numpy(image)
    physics = deepinv.physics.Tomography(views, image.shape[-1], normalize=True)
    sinogram = add_noise(physics.A(truth))

    class NonNegativeTv(deepinv.optim.TVPrior):
        def prox(self, *arguments: Any, **options: Any) -> Any:
            return super().prox(*arguments, **options).clamp(min=0)

    def solve(weight: float, steps: int, **options: Any) -> Any:
        prior, initial_value = NonNegativeTv(n_it_max=5), physics.fbp(sinogram).clamp(min=0)
        prior.TVModel.tau = 1.0  # at its default of 0.01, even 30 inner iterations are too few
        solver = deepinv.optim.FISTA(deepinv.optim.L2(), prior, weight, max_iter=steps)
        return solver(sinogram, physics, init=(initial_value, initial_value), **options)

    def compute_rmse(weight: float, steps: int) -> float:
        return float((solve(weight, steps) - truth).square().mean().sqrt())

    def run_trials(weight: float) -> list[Trial]:
        psnrs = solve(weight, MAX_STEP_COUNT, x_gt=truth, compute_metrics=True)[1]["psnr"][0]
        return [(steps, 10 ** (-psnr / 20), weight) for steps, psnr in enumerate(psnrs)]

    return lambda: [
        trial for w in (2.5e-5, 5e-5, 1e-4, 2e-4) for trial in run_trials(w)
    ], compute_rmse


def compare_case(size: int, views: int, target: int, threads: int) -> dict[str, object]:
    case, implementations = (
        (run_in_subprocess(create_phantom, size), views),
        (build_ddl_torch_solver, build_deepinv_solver),
    )
    searches = [
        run_in_subprocess(search_settings, implementation, *case, threads=threads)
        for implementation in implementations
    ]
    min_errors = [min(trial[1] for trial in trials) for trials in searches]
    selected_trials = [
        min(t for t in trials if t[1] <= ERROR_MARGIN * max(min_errors)) for trials in searches
    ]
    our_seconds, peer_seconds = (
        run_in_subprocess(time_trial, implementation, trial, *case, threads=threads)
        for implementation, trial in zip(implementations, selected_trials, strict=True)
    )
    return {
        "case": f"{size}², {views} views",
        "ours (s)": our_seconds,
        "deepinv (s)": peer_seconds,
        "ratio": peer_seconds / our_seconds,
        "target": target,
        "steps": f"{selected_trials[0][0]}, {selected_trials[1][0]}",
        "RMSE": f"{selected_trials[0][1]:.5f}, {selected_trials[1][1]:.5f}",
        "lowest RMSE": f"{min_errors[0]:.5f}, {min_errors[1]:.5f}",
    }


if __name__ == "__main__":
    thread_count = parse_threads()
    print_table([compare_case(*case, thread_count) for case in CASES])
