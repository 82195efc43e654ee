"""The index of DC in a readout that was acquired under a negative gradient, once it is flipped."""

from collections.abc import Callable, Iterable

import numpy as np


def flip_centres(
    rows: np.ndarray,
    read_samples: Callable[[np.ndarray], Iterable[np.ndarray]],
    *,
    is_siemens: bool,
) -> np.ndarray:
    """Convert the centre samples of reversed readouts from stored to flipped order.

    ISMRMRD's `center_sample` c counts the n stored samples, so DC flips to n - 1 - c. Other writers
    mean n - c (Siemens) or c itself. Where one of those equals the centre of a forward echo, the
    candidate that aligns the two echoes' central lines is chosen.

    Args:
        rows: (records,) of `RECORD_DTYPE`, the image and calibration records.
        read_samples: Yields (coil, sample) for each of the given rows.
        is_siemens: Whether the records come from a Siemens scanner.

    Returns:
        (records,), the centre of each row. That of a forward readout is unchanged.
    """
    centres = rows["centre"].copy()
    for sample_count, stored_centre in set(rows[["samples", "centre"]][rows["reversed"]].tolist()):
        same_length = rows["samples"] == sample_count
        selected = same_length & rows["reversed"] & (rows["centre"] == stored_centre)
        centre = sample_count - 1 - stored_centre
        forward = same_length & ~rows["reversed"]
        matching = forward & np.isin(rows["centre"], (sample_count - stored_centre, stored_centre))
        if matching.any():
            reference, echo = _get_central_row(rows[matching]), _get_central_row(rows[selected])
            forward_profile, profile = (
                np.linalg.norm(next(iter(read_samples(row))).astype(complex), axis=0)
                for row in (reference, echo)
            )
            forward_centre = int(reference["centre"][0])
            shifted = np.roll(profile[::-1], forward_centre - centre)
            if forward_profile @ profile[::-1] > forward_profile @ shifted:
                centre = forward_centre
        elif not forward.any() and (is_siemens or 2 * stored_centre == sample_count):
            centre = sample_count - stored_centre
        centres[selected] = centre
    return centres


def _get_central_row(rows: np.ndarray) -> np.ndarray:
    return rows[[np.hypot(rows["line"], rows["partition"]).argmin()]]
