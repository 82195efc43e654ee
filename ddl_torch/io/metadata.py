"""The units of a file's values, and the acquisition parameters of its volumes."""

from dataclasses import dataclass
from typing import Literal

Units = Literal["HU", "grey"]


@dataclass(frozen=True, kw_only=True)
class VolumeMetadata:
    """The acquisition parameters of one volume on the outer axis. None means unknown.

    Attributes:
        echo_number: The echo, from 1.
        temporal_index: The repetition or time frame, from 1.
        echo_time_ms: TE.
        repetition_time_ms: TR.
        flip_angle_deg: The excitation flip angle.
    """

    echo_number: int | None = None
    temporal_index: int | None = None
    echo_time_ms: float | None = None
    repetition_time_ms: float | None = None
    flip_angle_deg: float | None = None
