import numpy as np
import pytest

from ddl_torch.operators import ConeBeam, FanBeam, ParallelBeam

GOLDEN_RATIO = (1 + 5**0.5) / 2
DISTANCES = {"source_to_axis_mm": 300, "source_to_detector_mm": 500}


@pytest.mark.parametrize(
    "degrees",
    [
        np.arange(180),
        [0, 45, 90],
        np.linspace(-60, 60, 47, dtype=np.float32),
        np.linspace(0, 360, 77, endpoint=False),
        np.arange(180) + np.random.default_rng(0).normal(0, 0.01, 180),
        np.arange(50) * 180 / GOLDEN_RATIO,
        np.arange(50) * 180 / GOLDEN_RATIO % 180,
    ],
)
def test_rejects_degrees(degrees):
    for geometry_class, settings in (
        (ParallelBeam, {}),
        (FanBeam, DISTANCES),
        (ConeBeam, DISTANCES | {"slices": 3, "detector_rows": 3}),
    ):
        with pytest.raises(ValueError, match=r"radians.*degrees"):
            geometry_class((9, 8), degrees, 15, **settings)


@pytest.mark.parametrize(
    "step",
    [np.pi / GOLDEN_RATIO, 2 * np.pi / GOLDEN_RATIO**2, np.pi / (GOLDEN_RATIO + 6), np.pi / 10],
)
def test_accepts_radians_over_many_turns_and_their_subsets(step):
    generator = np.random.default_rng(0)
    for view_count in range(2, 200):
        geometry = ParallelBeam((9, 8), np.arange(view_count) * step, 15)
        views = generator.permutation(view_count)[: view_count // 2]
        assert geometry.subset(views.tolist()).angles == tuple(views * step)
