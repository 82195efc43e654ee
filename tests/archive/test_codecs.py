import imagecodecs
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from ddl_torch.archive.codecs import slab
from ddl_torch.archive.format.index import MAX_SLAB_VOXELS
from ddl_torch.archive.format.slabs import compute_slab_ranges

SLAB_STRATEGY = arrays.arrays(
    st.sampled_from([np.uint8, np.int8, np.int16, np.uint16]),
    arrays.array_shapes(min_dims=3, max_dims=3, max_side=9),
)


def measure_round_trip(values, **error_bound):
    data = slab.encode_slab(values, slab.ErrorBound(**error_bound))
    return slab.decode_slab(data, values.shape).astype(np.int64) - values, len(data)


@given(SLAB_STRATEGY, st.sampled_from([0, 0, 1, 5, 1000]))
def test_decoded_values_stay_within_error_bound_and_input_range(values, bound):
    errors, _ = measure_round_trip(values, max_error=bound)
    assert np.abs(errors).max() <= bound
    assert values.min() <= (values + errors).min() <= (values + errors).max() <= values.max()


@given(SLAB_STRATEGY, st.sampled_from([0, 0.3, 20, 1e5]))
def test_squared_error_meets_per_plane_budget(values, mean_square):
    budgets = np.floor(mean_square * values[0].size * np.linspace(1, 2, len(values)))
    errors, _ = measure_round_trip(values, budgets=budgets)
    assert ((errors**2).sum(axis=(1, 2)) <= budgets).all()


@pytest.mark.parametrize("rmse", [3, 13])
def test_rate_control_uses_most_of_budget(create_phantom, rmse):
    values = create_phantom((9, 96, 96))
    budgets = np.full(9, rmse**2 * 96.0**2)
    errors, _ = measure_round_trip(values, budgets=budgets)
    budget_fractions = (errors**2).sum(axis=(1, 2)) / budgets
    assert budget_fractions.max() <= 1
    assert budget_fractions.mean() > 0.85


def test_white_noise_bit_rate_is_near_entropy():
    values = np.rint(np.random.default_rng(0).normal(0, 20, (8, 128, 128))).astype(np.int16)
    bits = 8 * measure_round_trip(values)[1] / values.size
    assert 1 < bits / np.log2(20 * np.sqrt(2 * np.pi * np.e)) < 1.03


@pytest.mark.parametrize("bound", [0, 5])
def test_compresses_volume_better_than_jpeg_ls(create_phantom, bound):
    values = create_phantom((12, 128, 128))
    planes = (values - values.min()).astype(np.uint16)
    jpeg_ls_bytes = sum(len(imagecodecs.jpegls_encode(plane, bound)) for plane in planes)
    assert measure_round_trip(values, max_error=bound)[1] < 0.95 * jpeg_ls_bytes


def test_slice_correlation_reduces_size(create_phantom):
    correlated = create_phantom((9, 96, 96), noise=2)
    uncorrelated = np.stack([create_phantom((9, 96, 96), noise=2, seed=n)[n] for n in range(9)])
    budgets = np.full(9, 15.0**2 * 96**2)
    assert (
        measure_round_trip(correlated, budgets=budgets)[1]
        < 0.7 * measure_round_trip(uncorrelated, budgets=budgets)[1]
    )


@given(st.integers(1, 3000), st.integers(1, MAX_SLAB_VOXELS))
def test_slab_ranges_partition_stack_within_voxel_limit(count, area):
    runs = [range(count)[plane_range] for plane_range in compute_slab_ranges(count, area)]
    assert [index for run in runs for index in run] == list(range(count))
    assert all(0 < len(run) * area <= MAX_SLAB_VOXELS for run in runs)
