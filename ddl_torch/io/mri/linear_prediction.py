"""Linear prediction of k-space samples from their neighbours in all coils.

Small windows of true k-space lie near a subspace, because the object is smaller than the field
of view and the coil sensitivities are smooth. The misfit of a window w is wᴴ R⁻¹ w, where R is
the covariance of the other windows. Patches are (coil, z, y, x), and masks (z, y, x).
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

_RIDGE = 1e-4  # relative to the mean eigenvalue of R
_MIN_WINDOWS_PER_DIMENSION = 1.5


class Prediction(NamedTuple):
    """Estimates of unknown samples, in the order of `np.nonzero`.

    Attributes:
        values: (coil, sample). Zero for a sample that no window covers.
        misfit_ratios: (sample,): the misfit that the stored value adds to the windows that cover
            it, over their misfit with the estimate in its place.
    """

    values: np.ndarray
    misfit_ratios: np.ndarray


def index_windows(measured: np.ndarray, window_shape: tuple[int, ...]) -> np.ndarray:
    """List the windows whose samples are all measured.

    Args:
        measured: The sampling mask of a patch.
        window_shape: The length of a window along z, y and x.

    Returns:
        (window, tap) indices into the flattened mask.
    """
    tap_count = math.prod(window_shape)
    if any(np.greater(window_shape, measured.shape)):
        return np.zeros((0, tap_count), int)
    indices = np.arange(measured.size).reshape(measured.shape)
    windows = sliding_window_view(indices, window_shape).reshape(-1, tap_count)
    return windows[measured.ravel()[windows].all(1)]


def count_supported_coils(windows: np.ndarray) -> int:
    """Count the coils whose window covariance can be estimated.

    Args:
        windows: (window, tap) indices from `index_windows`.

    Returns:
        The largest coil count for which there are enough windows.
    """
    return int(len(windows) / (_MIN_WINDOWS_PER_DIMENSION * windows.shape[1]))


def score_outliers(patch: np.ndarray, windows: np.ndarray) -> np.ndarray:
    """Score how much a change of each sample alone would lower the misfit of its windows.

    Args:
        patch: (coil, z, y, x) k-space, normalised to a peak of about 1.
        windows: (window, tap) indices from `index_windows`.

    Returns:
        (z, y, x) scores, whose mean is about 1 without outliers.
    """
    coil_count, tap_count = len(patch), windows.shape[1]
    vectors = _normalise_windows(_gather_windows(patch, windows))
    precision = _estimate_precision(vectors)
    by_tap = (vectors @ precision.T).view(float).ravel()
    targets = (2 * coil_count * windows[..., None] + np.arange(2 * coil_count)).ravel()
    gradients = np.bincount(targets, by_tap, 2 * patch.size).view(complex).reshape(-1, coil_count)
    curvature = np.einsum("acad->cd", precision.reshape((tap_count, coil_count) * 2))
    scores = ((gradients @ np.linalg.inv(curvature).T) * gradients.conj()).real.sum(1)
    return (scores / coil_count).reshape(patch.shape[1:])


def predict_samples(patch: np.ndarray, windows: np.ndarray, unknown_mask: np.ndarray) -> Prediction:
    """Find the values that minimise the misfit. R comes from windows without unknown samples.

    Args:
        patch: (coil, z, y, x) k-space, normalised to a peak of about 1.
        windows: (window, tap) indices from `index_windows`.
        unknown_mask: The mask of the samples to estimate.

    Returns:
        The estimates and their misfit ratios.
    """
    coil_count, tap_count = len(patch), windows.shape[1]
    stored = patch[:, unknown_mask].T
    is_covering = unknown_mask.ravel()[windows].any(1)
    selection = (windows[is_covering, :, None] == np.flatnonzero(unknown_mask)).astype(float)
    vectors = _gather_windows(np.where(unknown_mask, 0, patch), windows)
    precision = _estimate_precision(_normalise_windows(vectors[~is_covering]))
    vectors = vectors[is_covering]
    # Normalise each window, because the power varies by orders of magnitude within a patch.
    weights = _invert_positive((abs(vectors) ** 2).sum(1))
    weighted = selection * weights[:, None, None]

    by_tap = precision.reshape((tap_count, coil_count) * 2)
    pairs = np.tensordot(weighted, selection, (0, 0))
    curvature = np.tensordot(pairs, by_tap, ((0, 2), (0, 2))).transpose(0, 2, 1, 3)
    slopes = (vectors @ precision.T).reshape(-1, tap_count, coil_count)
    gradient = np.tensordot(weighted, slopes, ((0, 1), (0, 1)))
    matrix = curvature.reshape(stored.size, stored.size).copy()
    diagonal = matrix.diagonal()
    np.fill_diagonal(matrix, np.where(diagonal == 0, 1, diagonal))  # for uncovered samples
    values = -np.linalg.solve(matrix, gradient.ravel()).reshape(stored.shape)

    completed = vectors + (selection @ values).reshape(vectors.shape)
    misfits = ((completed @ precision.T) * completed.conj()).real.sum(1) @ weighted.sum(1)
    errors = stored - values
    added = np.einsum("ic,icid,id->i", errors.conj(), curvature, errors).real
    return Prediction(values.T, added * _invert_positive(misfits))


def _gather_windows(patch: np.ndarray, windows: np.ndarray) -> np.ndarray:
    """Return (window, tap * coil) samples."""
    samples = patch.reshape(len(patch), -1).T.astype(np.complex128, order="C")
    return samples.take(windows, 0).reshape(len(windows), windows.shape[1] * len(patch))


def _normalise_windows(vectors: np.ndarray) -> np.ndarray:
    parts = vectors.view(float)
    return (parts * _invert_positive(np.sqrt(np.vecdot(parts, parts)))[:, None]).view(complex)


def _estimate_precision(vectors: np.ndarray) -> np.ndarray:
    """Return R⁻¹ for (window, dimension) vectors of unit norm."""
    window_count, dimension = vectors.shape
    # NumPy computes a real AᵀA by a symmetric rank-k update, which halves the operation count.
    parts = vectors.view(float)
    gram = parts.T @ parts / max(1, window_count)
    covariance = gram[::2, ::2] + gram[1::2, 1::2] + 1j * (gram[1::2, ::2] - gram[::2, 1::2])
    return np.linalg.inv(covariance + _RIDGE / dimension * np.eye(dimension))


def _invert_positive(values: np.ndarray) -> np.ndarray:
    return np.divide(1, values, out=np.zeros_like(values), where=values > 0)
