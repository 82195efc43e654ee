import pytest
import torch

from ddl_torch.errors import InputError
from ddl_torch.tasks import CbctSuperResolution, Seed, build_task


def create_cylinder(slices):
    """Create an off-centre water cylinder with a dense rod whose value grows along the axis."""
    y, x = torch.meshgrid(torch.arange(45), torch.arange(38), indexing="ij")
    volume = (0.5 * (torch.hypot(x - 20.0, y - 21.0) < 15)).repeat(slices, 1, 1)
    volume[:, 13:19, 22:28] = torch.linspace(0.7, 1, slices)[:, None, None]
    return volume


@pytest.mark.parametrize("slices", [2, 47])
def test_virtual_scan_preserves_values_and_positions_across_orbits(slices):
    volume = create_cylinder(slices)
    image = CbctSuperResolution(views=90, photons=1e8).simulate_cbct(volume, 2, 5, 0)
    assert image.shape == volume.shape
    for region in ((slice(23, 30), slice(14, 22)), (slice(15, 17), slice(24, 26)), (0, slice(9))):
        error_hu = 2000 * (image - volume)[:, *region].flatten(1).mean(1)
        assert error_hu.abs().max() < 25


def test_noise_depends_on_seed_photons_and_electronic_noise():
    def measure_noise_sigma(seed=1, **settings):
        task = CbctSuperResolution(views=60, **settings)
        first, second = (
            task.simulate_cbct(create_cylinder(4), 2, 2, scan_seed) for scan_seed in (0, seed)
        )
        return float((first - second)[:, 15:28, 14:27].std())

    baseline_sigma = measure_noise_sigma(photons=1e4, electronic_noise=0)
    assert measure_noise_sigma(seed=0) == 0
    assert measure_noise_sigma(photons=4e4, electronic_noise=0) == pytest.approx(
        baseline_sigma / 2, rel=0.15
    )
    # 60 mm of water leave 3,000 photons, whose own variance this doubles.
    assert measure_noise_sigma(photons=1e4, electronic_noise=55) == pytest.approx(
        baseline_sigma * 2**0.5, rel=0.15
    )


@pytest.mark.parametrize("scale", [2, 2.1, 2.4, 2.9, 4])
def test_target_is_uncropped_and_aligned_at_every_scale(scale):
    task, ramp = CbctSuperResolution(scale=scale), torch.arange(67.0).expand(1, 1, 53, 67)
    measurement, target = task.simulate(task.prepare_images(ramp), torch.ones(1), [Seed("")])
    assert torch.equal(target, ramp)
    assert (measurement.reconstruct_direct() - ramp)[..., 16:-16].abs().max() < 0.03


def test_rejects_varying_scanner_settings():
    with pytest.raises(InputError, match="scanned once"):
        build_task("cbct_sr", {"vary": {"photons": [1e3, 1e4]}})
