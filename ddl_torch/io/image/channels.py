"""Channel layouts of an image: 1 is grey, 2 grey and alpha, 3 RGB, and 4 RGB and alpha.

Grey planes are (rows, columns), all others (rows, columns, channels). Alpha is not premultiplied.
"""

import numpy as np

LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114])
LUMA_NOTE = "colour is turned to BT.601 luma"
ALPHA_NOTE = "transparency is dropped"


def compute_luma(colour: np.ndarray) -> np.ndarray:
    """Compute full-range BT.601 luma.

    Args:
        colour: RGB or RGBA values, (..., 3 or 4).

    Returns:
        Luma in the same units, (...).
    """
    return colour[..., :3] @ LUMA_WEIGHTS


def count_channels(*, colour: bool, alpha: bool) -> int:
    """Return the number of channels in a layout, from 1 to 4.

    Args:
        colour: Whether the layout is RGB rather than grey.
        alpha: Whether it has an alpha channel.
    """
    return (3 if colour else 1) + alpha


def has_colour(channels: int) -> bool:
    """Return whether a layout is RGB rather than grey.

    Args:
        channels: The number of channels, from 1 to 4.
    """
    return channels > 2


def has_alpha(channels: int) -> bool:
    """Return whether a layout has an alpha channel.

    Args:
        channels: The number of channels, from 1 to 4.
    """
    return channels % 2 == 0


def get_opaque_alpha(dtype: np.dtype) -> float:
    """Return the alpha of an opaque pixel: the maximum of an integer type, or else 1.

    Args:
        dtype: The type in which the image is stored.
    """
    return float(np.iinfo(dtype).max) if dtype.kind in "iu" else 1.0


def split_alpha(plane: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """Separate the alpha channel of a plane.

    Args:
        plane: (rows, columns) or (rows, columns, channels).

    Returns:
        The grey or RGB values, (rows, columns, 1 or 3), and alpha, (rows, columns), or None.
    """
    plane = np.atleast_3d(plane)
    return (plane[..., :-1], plane[..., -1]) if has_alpha(plane.shape[2]) else (plane, None)


def join_alpha(colour_values: np.ndarray, alpha: np.ndarray | None) -> np.ndarray:
    """Reverse `split_alpha`.

    Args:
        colour_values: The grey or RGB values, (rows, columns, 1 or 3).
        alpha: (rows, columns), or None.

    Returns:
        (rows, columns) for grey without alpha, and otherwise (rows, columns, channels).
    """
    if alpha is not None:
        return np.dstack([colour_values, alpha])
    return colour_values[..., 0] if colour_values.shape[2] == 1 else colour_values


def convert_channels(plane: np.ndarray, channels: int, dtype: np.dtype) -> np.ndarray:
    """Convert a plane to another layout. RGB becomes grey as luma, and added alpha is opaque.

    Args:
        plane: (rows, columns) or (rows, columns, stored channels).
        channels: The number of channels of the result, from 1 to 4.
        dtype: The type in which the image is stored, which determines the opaque alpha.

    Returns:
        A contiguous float32 plane, (rows, columns) or (rows, columns, channels).
    """
    colour_values, alpha = split_alpha(plane)
    if has_colour(channels):
        colour_values = np.repeat(colour_values, 3 // colour_values.shape[2], 2)
    elif colour_values.shape[2] == 3:
        colour_values = compute_luma(colour_values)[..., None]
    if alpha is None and has_alpha(channels):
        alpha = np.full(plane.shape[:2], get_opaque_alpha(dtype))
    joined = join_alpha(colour_values, alpha if has_alpha(channels) else None)
    return np.ascontiguousarray(joined, np.float32)
