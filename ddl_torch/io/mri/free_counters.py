"""Loop counters whose meaning the pulse sequence defines: segment, `user[i]` and `Ida` to `Ide`.

One sequence numbers its images with such a counter, and another the shots of a single image.
"""

from collections.abc import Mapping

import numpy as np

from ddl_torch.io.mri.acquisitions import IMAGE, IMAGE_AND_CALIBRATION, VOLUME_COUNTERS, has_role
from ddl_torch.messages import WarningMessage

SEGMENT = "segment"


def assign_free_counters(
    table: np.ndarray, averages: np.ndarray, counters: Mapping[str, np.ndarray]
) -> list[str]:
    """Set `table["other"]` from the counters that distinguish repeated lines.

    Args:
        table: (records,) of `RECORD_DTYPE`, with lines counted from DC.
        averages: (records,), the average counter.
        counters: (records,) values under each counter's name in the format.

    Returns:
        A message for each counter that varies among the image records, and for repeated lines
        that no counter distinguishes.
    """
    is_image = has_role(table, IMAGE, IMAGE_AND_CALIBRATION)
    rows = table[is_image]
    value_counts = {name: len(np.unique(values[is_image])) for name, values in counters.items()}
    # A counter of images has fewer values than a time stamp, which also distinguishes repeats.
    varying_names = sorted(
        (n for n in counters if value_counts[n] > 1), key=value_counts.__getitem__
    )
    if not len(rows):
        return []
    fields = ("slice", *VOLUME_COUNTERS, "partition", "line")
    line_ids = _rank_rows(averages[is_image], *(rows[field] for field in fields))
    messages: list[str] = []
    record_ids = _rank_rows(line_ids, *(counters[name][is_image] for name in varying_names))
    if repeat_count := len(rows) - 1 - record_ids.max():
        text = (
            f"records that repeat a line under identical counters are averaged: {repeat_count}; "
            "unless they are averages, the file is damaged or its counters are not set"
        )
        messages.append(WarningMessage(text))
    for name in varying_names:
        values = counters[name][is_image]
        refined_ids = _rank_rows(line_ids, values)
        repeated_fraction = refined_ids.max() / max(1, line_ids.max()) - 1
        if refined_ids.max() == line_ids.max():
            messages.append(f"the counter {name} repeats no line, so its values form one image")
        # The segments of one image may share their central lines.
        elif name == SEGMENT and repeated_fraction < 0.5:
            messages.append(f"lines that are repeated under the counter {name} are averaged")
        elif _spans_dc(rows["line"], values):
            line_ids = refined_ids
            table["other"] = _rank_rows(table["other"], counters[name])
            messages.append(f"the {value_counts[name]} values of the counter {name} are volumes")
        else:
            text = (
                f"lines that are repeated under the counter {name} are averaged, as its values "
                "do not form separate images; if they differ in contrast, number them as sets"
            )
            messages.append(WarningMessage(text))
    return messages


def _rank_rows(*columns: np.ndarray) -> np.ndarray:
    """Number the distinct rows of integer `columns` from 0, in lexicographic order."""
    ranks = np.zeros(len(columns[0]), np.int64)
    for column in columns:
        if span := int(np.ptp(column)):
            ranks = np.unique(ranks * (span + 1) + column, return_inverse=True)[1]
    return ranks


def _spans_dc(lines: np.ndarray, values: np.ndarray) -> bool:
    """Return whether each counter value has lines on both sides of DC."""
    return np.array_equal(np.unique(values[lines < 0]), np.unique(values[lines > 0])) and bool(
        np.isin(values, values[lines > 0]).all()
    )
