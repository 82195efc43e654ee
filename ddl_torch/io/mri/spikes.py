"""Detection and replacement of spikes in Cartesian k-space.

A spike is a sample, or a short burst along the readout, to which electrical interference has
added. Blocks are centred (coil, z, y, x), with zeros where unmeasured. Masks are (z, y, x),
and lists of indices (n, 3).
"""

from collections.abc import Iterator
from functools import cache

import numpy as np

from ddl_torch.io.mri.linear_prediction import (
    count_supported_coils,
    index_windows,
    predict_samples,
    score_outliers,
)
from ddl_torch.io.mri.raw_scan import BlockFilter, RawScan, RawSlice
from ddl_torch.io.mri.sample_power import compute_power, find_centre
from ddl_torch.messages import WarningMessage

KEEP_KSPACE_ADVICE = "in ddl infer, --keep-kspace turns this off"

_MIN_PEAK_FRACTION = 2e-3  # a smaller amplitude, relative to the peak, is invisible in the image
_MAX_PASS_COUNT = 8
_LOBE_RADIUS = 3  # of the main lobe around DC
_MIN_PERIODIC_CONTRAST = 8.0  # power of a periodic structure's peak over the local median
_MIN_FLANK_RATIO = 0.01  # power beside an unmeasured peak over that of its mirrored counterpart
_MIN_FLANK_CONTRAST = 8.0  # the same power over the local median
_MIN_COHERENCE = 0.93  # of coil vectors that have one source
_MAX_LOBE_ERROR = 0.6  # relative; about 1 for a spike, whose neighbours are not raised

# The test against the power of the neighbours.
_MIN_POWER_RATIOS = (25.0, 20.0, 14.0, 10.0)  # for 1, 2, 3 and more coils, whose sum varies less
_TILE_LENGTH = 8
_NEIGHBOUR_COUNT = 40
_OFFSET_COUNT = 800  # the nearest positions, among which measured neighbours are sought
_BURST_RADIUS = 2
_MAX_CANDIDATE_COUNT = 2048

# The test against a linear prediction.
_CENTRE_SHAPE = (16, 28, 28)
_PATCH_SHAPE = (5, 28, 28)  # around a sample that is replaced
_WINDOW_SHAPES = ((1, 3, 3), (1, 1, 5), (1, 5, 1), (5, 1, 1))  # in order of preference
_MAX_VIRTUAL_COIL_COUNT = 6
_MIN_OUTLIER_SCORE = 5.0
_MAX_CENTRAL_CANDIDATE_COUNT = 8
_MIN_MISFIT_RATIOS = (8.0, 4.0, 3.0, 2.0)  # for 1, 2, 3 and more coils


class SpikeFilter:
    """A wrapper of a scan that replaces and counts k-space spikes while slices are read.

    Args:
        scan: The raw data to filter.

    Attributes:
        spike_count: The largest number of samples that one pass over the scan has replaced.
    """

    def __init__(self, scan: RawScan) -> None:
        self.scan = scan
        self.spike_count = 0
        self._is_clean = False

    def slices(self, block_filter: BlockFilter | None = None) -> Iterator[RawSlice]:
        """Stream slices without spikes. After a full pass finds none, later ones skip the search.

        Args:
            block_filter: As in `RawScan.slices`; applied after the spikes are replaced.

        Yields:
            The slices of the scan.
        """
        if self._is_clean:
            yield from self.scan.slices(block_filter)
            return
        pass_spike_count = 0

        def filter_block(block: np.ndarray) -> np.ndarray:
            nonlocal pass_spike_count
            block, count = replace_spikes(block)
            pass_spike_count += count
            self.spike_count = max(self.spike_count, pass_spike_count)
            return block if block_filter is None else block_filter(block)

        yield from self.scan.slices(filter_block)
        self._is_clean = not pass_spike_count

    def create_messages(self) -> list[str]:
        """Return a warning with the number of spikes read so far, if there are any."""
        if not self.spike_count:
            return []
        message = (
            f"spikes in k-space are left out (samples: {self.spike_count}); a prediction from "
            f"the neighbouring samples replaces each; {KEEP_KSPACE_ADVICE}"
        )
        return [WarningMessage(message)]


def replace_spikes(block: np.ndarray) -> tuple[np.ndarray, int]:
    """Replace each spike by a prediction from its neighbours, or by zero where there is none.

    Args:
        block: Finite centred k-space, (coil, z, y, x) complex64, with zeros where unmeasured.

    Returns:
        The block, which is the argument itself if it has no spikes and else a copy, and the
        number of k-space positions that were replaced.
    """
    replaced = np.zeros(block.shape[1:], bool)
    for _ in range(_MAX_PASS_COUNT):  # a large spike hides smaller ones
        power = compute_power(block)
        if not power.any():
            break
        measured, centre = (power > 0) | replaced, find_centre(power)
        indices = _find_isolated_spikes(power, measured, centre, len(block))
        indices = indices[~replaced[*indices.T] & ~_is_periodic(block, power, centre, indices)]
        if not len(indices):
            indices = _find_central_spikes(block, measured, centre)
            is_kept = _is_periodic(block, power, centre, indices)
            if is_kept.any():  # DC is then one peak of a series, and as unpredictable as the others
                is_kept |= _compute_dc_distance(indices, centre, power.shape) == 0
            indices = indices[~replaced[*indices.T] & ~is_kept]
        if not len(indices):
            break
        replaced[*indices.T] = True
        block = _replace_samples(block, measured, replaced)
    return block, int(np.count_nonzero(replaced))


def _find_isolated_spikes(
    power: np.ndarray, measured: np.ndarray, centre: np.ndarray, coil_count: int
) -> np.ndarray:
    """Return the indices of samples whose power is far above that of their neighbours."""
    min_ratio = _MIN_POWER_RATIOS[:coil_count][-1]
    indices = _screen_samples(power, min_ratio)
    # The DC sample of an object that fills the field of view is isolated too. Without calibration
    # lines, so is each measured sample of the main lobe.
    lobe = _get_region(centre, (2 * _LOBE_RADIUS + 1,) * 3, power.shape)
    exempt_radius = 1 if measured[lobe].all() else _LOBE_RADIUS + 1
    indices = indices[_compute_dc_distance(indices, centre, power.shape) > exempt_radius]
    if not len(indices):
        return indices
    offsets = _list_offsets(tuple(length > 1 for length in power.shape))
    distances = abs(offsets).max(1)
    is_adjacent, is_distant = distances == 1, distances > _BURST_RADIUS
    # A burst extends along the readout, which may be any of these lines through the sample.
    lines = [~np.delete(offsets, axis, 1).any(1) for axis in np.flatnonzero(offsets.any(0))]
    adjacent = _gather_neighbours(power, indices, offsets[is_adjacent])
    adjacent_levels = np.stack(
        [adjacent[:, ~line[is_adjacent]].max(1, initial=0) for line in lines]
    )
    is_prominent = power[*indices.T] > min_ratio * adjacent_levels
    indices, is_prominent = indices[is_prominent.any(0)], is_prominent[:, is_prominent.any(0)]
    if not len(indices):
        return indices

    max_level = power[*indices.T] / min_ratio
    neighbours = _gather_neighbours(power, indices, offsets)
    for line, is_spike in zip(lines, is_prominent, strict=True):
        level, count = _compute_quantile(neighbours[:, is_distant | ~line], 0.75, _NEIGHBOUR_COUNT)
        is_spike &= (level < max_level) & (count >= _NEIGHBOUR_COUNT // 2)
        # A straight edge in the object raises a whole line.
        is_prominent &= _compute_quantile(neighbours[:, is_distant & line], 0.75, 8)[0] < max_level
    return indices[is_prominent.any(0)]


def _is_periodic(
    block: np.ndarray, power: np.ndarray, centre: np.ndarray, indices: np.ndarray
) -> np.ndarray:
    """Test each index for a peak of a periodic structure, such as a grid phantom or tagging.

    Such a peak is weaker than DC, and has a counterpart mirrored about DC. The counterpart lies
    exactly opposite, or approximately so if the peak has the coil vector of DC. If the opposite
    sample is unmeasured, the peak must repeat the main lobe around DC, or the measured samples
    beside the opposite one must hold the flank of a peak.
    """
    is_periodic = np.zeros(len(indices), bool)
    if not len(indices):
        return is_periodic
    offsets, values = _list_offsets(tuple(length > 1 for length in power.shape)), power[*indices.T]
    neighbours = _gather_neighbours(power, indices, offsets[: 2 * _NEIGHBOUR_COUNT])
    # Opposite samples have similar power in any scan, so only prominent ones are evidence.
    median, _ = _compute_quantile(neighbours, 0.5, _NEIGHBOUR_COUNT)
    is_prominent = values > _MIN_PERIODIC_CONTRAST * median
    wide_offsets, offsets = offsets[: 4 * _NEIGHBOUR_COUNT], offsets[abs(offsets).max(1) <= 2]
    for origin in (centre, np.array(power.shape) // 2):
        strongest = _gather_neighbours(power, origin[None], offsets).argmax()
        dc = (origin + offsets[strongest]) % power.shape
        ratios = _gather_neighbours(power, 2 * origin - indices, offsets) / values[:, None]
        has_exact_mirror = is_prominent & (ratios[:, 0] > 1 / 2) & (ratios[:, 0] < 2)
        has_near_mirror = ratios.max(1) > 1 / 4
        is_coherent = _is_coherent(block[:, *indices.T], block[:, *dc, None])
        is_replica = (ratios[:, 0] == 0) & _repeats_main_lobe(block, dc, indices)
        flanks = ratios.max(1) * values
        background, _ = _compute_quantile(
            _gather_neighbours(power, 2 * origin - indices, wide_offsets), 0.5, _NEIGHBOUR_COUNT
        )
        has_mirror_flank = (
            (ratios[:, 0] == 0)
            & (flanks > _MIN_FLANK_RATIO * values)
            & (flanks > _MIN_FLANK_CONTRAST * background)
        )
        is_periodic |= (values < power[*dc]) & (
            has_exact_mirror | has_mirror_flank | ((has_near_mirror | is_replica) & is_coherent)
        )
    is_periodic &= _compute_dc_distance(indices, centre, power.shape) > _LOBE_RADIUS
    # The weaker samples beside a peak are its flanks.
    is_near = abs(indices[:, None] - indices[is_periodic]).max(2) <= _BURST_RADIUS
    return (is_near & (values[:, None] <= values[is_periodic])).any(1)


def _repeats_main_lobe(block: np.ndarray, dc: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Test each index for whether its neighbours are those of `dc`, scaled as the sample is."""
    offsets = _list_offsets(tuple(length > 1 for length in block.shape[1:]))
    offsets = offsets[abs(offsets).sum(1) <= 1]
    positions = (np.vstack([dc, indices])[:, None] + offsets) % block.shape[1:]
    samples = block[:, *np.moveaxis(positions, -1, 0)].astype(np.complex128)  # (coil, n, offset)
    lobe, peaks = samples[:, :1], samples[:, 1:]
    gains = (lobe[..., :1].conj() * peaks[..., :1]).sum(0) / (
        np.linalg.norm(lobe[..., 0]) ** 2 or 1
    )
    expected, actual = (gains * lobe * (peaks != 0))[..., 1:], (peaks * (lobe != 0))[..., 1:]
    errors, norms = (np.linalg.norm(part, axis=(0, 2)) for part in (actual - expected, expected))
    return errors < _MAX_LOBE_ERROR * norms


def _is_coherent(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Test whether the columns of two (coil, n) arrays are nearly parallel."""
    first, second = first.astype(np.complex128), second.astype(np.complex128)
    norms = np.linalg.norm(first, axis=0) * np.linalg.norm(second, axis=0)
    return abs((first.conj() * second).sum(0)) > _MIN_COHERENCE * norms


def _compute_dc_distance(
    indices: np.ndarray, centre: np.ndarray, shape: tuple[int, ...]
) -> np.ndarray:
    """Return how many samples (..., 3) indices lie from `centre` or, if nearer, from n // 2."""
    return np.minimum(*(abs(indices - dc).max(-1) for dc in (centre, np.array(shape) // 2)))


def _screen_samples(power: np.ndarray, min_ratio: float) -> np.ndarray:
    """Return (n, 3) indices of the strongest samples far above their tile's geometric mean."""
    sums = np.stack([np.log(power, out=np.zeros_like(power), where=power > 0), power > 0])
    for axis, length in enumerate(power.shape):
        if length > 1:
            sums = np.add.reduceat(sums, np.arange(0, length, _TILE_LENGTH), axis + 1)
    limit = 0.5 * min_ratio * np.exp(sums[0] / sums[1].clip(min=1))
    limit = limit.clip(min=_MIN_PEAK_FRACTION**2)
    for axis, length in reversed(list(enumerate(power.shape))):
        limit = limit.take(np.arange(length) // _TILE_LENGTH, axis)
    candidates = np.flatnonzero(power > limit)
    strongest = candidates[np.argsort(power.ravel()[candidates])[-_MAX_CANDIDATE_COUNT:]]
    return np.stack(np.unravel_index(strongest, power.shape), 1)


@cache
def _list_offsets(used_axes: tuple[bool, ...]) -> np.ndarray:
    """Return the (n, 3) offsets along `used_axes` that are nearest to zero, in order."""
    ranges = [np.arange(-16, 17) if is_used else [0] for is_used in used_axes]
    offsets = np.stack(np.meshgrid(*ranges, indexing="ij"), -1).reshape(-1, len(used_axes))
    order = np.argsort((offsets**2).sum(1), kind="stable")[:_OFFSET_COUNT]
    return np.asfortranarray(offsets[order])  # so that reductions over axis 1 are vectorised


def _gather_neighbours(power: np.ndarray, indices: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Return (index, offset) values. The grid is periodic."""
    positions = np.moveaxis(indices[:, None] + offsets, -1, 0)
    return power.ravel()[np.ravel_multi_index(tuple(positions), power.shape, mode="wrap")]


def _compute_quantile(
    values: np.ndarray, fraction: float, max_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return a quantile of each row's first `max_count` non-zero values, and their number."""
    is_used = (values > 0) & (np.cumsum(values > 0, 1) <= max_count)
    count = is_used.sum(1)
    descending = np.sort(values * is_used, 1)[:, ::-1]
    return descending[np.arange(len(values)), (count * (1 - fraction)).astype(int)], count


def _find_central_spikes(block: np.ndarray, measured: np.ndarray, centre: np.ndarray) -> np.ndarray:
    """Return the indices of samples around DC that contradict their linear prediction.

    The signal is strongest there, so a spike that corrupts the coil maps need not stand out.
    """
    region = _get_region(centre, _CENTRE_SHAPE, measured.shape)
    windows = index_windows(measured[region], _WINDOW_SHAPES[0])
    coil_count = min(_MAX_VIRTUAL_COIL_COUNT, count_supported_coils(windows[::2]))
    if not coil_count:
        return np.zeros((0, 3), int)
    patch = _compress_coils(_normalise_patch(block[:, *region])[0], coil_count)
    scores, indices = score_outliers(patch, windows), np.moveaxis(np.mgrid[region], 0, -1)
    distances = _compute_dc_distance(indices, centre, measured.shape)
    if len(patch) == 1:  # an error in DC cannot be told from a uniform background
        scores[distances <= 1] = 0
    # If the object fills the field of view, the outer samples do not predict the main lobe.
    # Its samples must predict each other, so only one of them is a candidate at a time.
    is_in_lobe = distances <= _LOBE_RADIUS
    scores[is_in_lobe & (scores < scores[is_in_lobe].max())] = 0
    cutoff = np.sort(scores, None)[-_MAX_CENTRAL_CANDIDATE_COUNT:][0]
    is_candidate = scores >= max(cutoff, _MIN_OUTLIER_SCORE)
    if not is_candidate.any():
        return indices[is_candidate]
    stored, (values, misfit_ratios) = (
        patch[:, is_candidate],
        predict_samples(patch, windows, is_candidate),
    )
    min_ratio = _MIN_MISFIT_RATIOS[: len(patch)][-1]
    is_spike = misfit_ratios > min_ratio
    is_spike &= np.linalg.norm(stored - values, axis=0) > _MIN_PEAK_FRACTION
    if not is_spike.any():
        return np.zeros((0, 3), int)
    # Likewise, the prediction of DC itself can be too small. It then keeps the coil vector of the
    # stored sample, or it is a local minimum between the neighbours.
    amplitudes = np.linalg.norm(patch, axis=0)
    neighbour_amplitudes = np.maximum(
        *(np.minimum(*(np.roll(amplitudes, step, axis) for step in (-1, 1))) for axis in (1, 2))
    )
    is_unreliable = _is_coherent(stored, values) | (
        np.linalg.norm(values, axis=0) < 0.7 * neighbour_amplitudes[is_candidate]
    )
    is_spike &= (distances[is_candidate] > 1) | ((misfit_ratios > 2 * min_ratio) & ~is_unreliable)
    return indices[is_candidate][is_spike]


def _compress_coils(patch: np.ndarray, max_count: int) -> np.ndarray:
    """Keep up to `max_count` principal components, without those that are empty."""
    samples = patch.reshape(len(patch), -1)
    energies, vectors = np.linalg.eigh(samples @ samples.conj().T)
    vectors = vectors[:, energies > 1e-6 * energies[-1]][:, -max_count:]
    return (vectors.conj().T @ samples).reshape(-1, *patch.shape[1:])


def _replace_samples(block: np.ndarray, measured: np.ndarray, unknown: np.ndarray) -> np.ndarray:
    """Return a copy with each `unknown` sample predicted from the patch around it."""
    block = np.where(unknown, 0, block)
    result = block.copy()
    for index in np.argwhere(unknown):
        region = _get_region(index, _PATCH_SHAPE, unknown.shape)
        local_index = index - [part.start for part in region]
        flat_index = np.ravel_multi_index(tuple(local_index), unknown[region].shape)
        for window_shape in _WINDOW_SHAPES:
            windows = index_windows(measured[region], window_shape)
            is_covering = (windows == flat_index).any(1)
            is_clean = ~unknown[region].ravel()[windows].any(1)
            if is_covering.any() and count_supported_coils(windows[is_clean]):
                # Other spikes in its windows are estimated along with it.
                targets = np.zeros_like(unknown[region])
                targets.flat[windows[is_covering]] = True
                targets &= unknown[region]
                patch, peak = _normalise_patch(block[:, *region])
                values, _ = predict_samples(patch, windows[is_covering | is_clean], targets)
                result[:, *index] = peak * values[:, np.count_nonzero(targets.flat[:flat_index])]
                break
    return result


def _normalise_patch(patch: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the patch over its largest root sum of squares, and that divisor."""
    patch = patch.astype(np.complex128)
    peak = float(np.sqrt((patch.real**2 + patch.imag**2).sum(0).max())) or 1.0
    return patch * (1 / peak), peak


def _get_region(
    index: np.ndarray, max_shape: tuple[int, ...], shape: tuple[int, ...]
) -> tuple[slice, ...]:
    """Return the slices of up to `max_shape` around `index`, moved to lie within `shape`."""
    lengths = np.minimum(max_shape, shape)
    starts = np.clip(index - lengths // 2, 0, np.subtract(shape, lengths))
    return tuple(map(slice, starts, starts + lengths, strict=True))
