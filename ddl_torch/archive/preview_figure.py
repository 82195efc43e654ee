"""The figure that `trial` writes: a decoded slice, a detail and the error, per setting."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

_DETAIL_SIZE = 96


def draw_errors(path: Path, labels: Sequence[str], planes: Sequence[np.ndarray]) -> None:
    """Draw one column per quality setting, with a common colour scale for the errors.

    Args:
        path: The image file to write.
        labels: The title of each column.
        planes: One decoded slice per label, (rows, columns). The first is the original.
    """
    original = planes[0]
    foreground = original[original > original.min()] if np.ptp(original) else original
    low, high = np.percentile(foreground, [0.5, 99.5])
    error_limit = max(1, *(np.percentile(np.abs(plane - original), 99.5) for plane in planes))
    detail_region = _find_detail_region(original.clip(low, high))
    figure = Figure(figsize=(3 * len(planes) + 1, 9.4), layout="constrained")
    grid = figure.subplots(3, len(planes), squeeze=False)
    for (image_axes, detail_axes, error_axes), label, plane in zip(
        grid.T, labels, planes, strict=True
    ):
        image_axes.set_title(label)
        image_axes.imshow(plane, cmap="gray", vmin=low, vmax=high)
        detail_axes.imshow(
            plane[detail_region], cmap="gray", vmin=low, vmax=high, interpolation="nearest"
        )
        error_image = error_axes.imshow(
            plane - original, cmap="RdBu_r", vmin=-error_limit, vmax=error_limit
        )
    for axes in grid.flat:
        axes.set(xticks=[], yticks=[])
    for axes, name in zip(grid[:, 0], ("restored", "detail", "error"), strict=True):
        axes.set_ylabel(name)
    figure.colorbar(error_image, ax=grid[2].tolist(), label="grey levels", pad=0.01)
    figure.savefig(path, dpi=150)


def _find_detail_region(plane: np.ndarray) -> tuple[slice, slice]:
    """Find the square with the most edges. The square root down-weights the body's outline."""
    edges = np.abs(np.diff(plane, axis=0, prepend=plane[:1])) ** 0.5
    ys, xs = (
        range(0, max(1, length - _DETAIL_SIZE + 1), _DETAIL_SIZE // 4) for length in plane.shape
    )
    squares = [(slice(y, y + _DETAIL_SIZE), slice(x, x + _DETAIL_SIZE)) for y in ys for x in xs]
    return max(squares, key=lambda square: edges[square].sum())
