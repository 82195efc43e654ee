"""The pulse sequence's timing, as a raw MRI header lists it, assigned to volumes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ddl_torch.io.metadata import VolumeMetadata


@dataclass(frozen=True)
class SequenceParameters:
    """Pulse sequence parameters. Each field has no value, one for the scan, or one per echo.

    Attributes:
        echo_times_ms: TE.
        repetition_times_ms: TR.
        flip_angles_deg: The nominal flip angles.
    """

    echo_times_ms: tuple[float, ...] = ()
    repetition_times_ms: tuple[float, ...] = ()
    flip_angles_deg: tuple[float, ...] = ()

    def describe_volumes(
        self, echo_indices: Sequence[int], time_indices: Sequence[int | None]
    ) -> tuple[VolumeMetadata, ...]:
        """Assign the parameters to volumes.

        Args:
            echo_indices: The echo counter of each volume, from 0.
            time_indices: The time frame of each volume, from 0, or None outside a time series.

        Returns:
            The metadata of each volume, with None for values that cannot be assigned to it.
        """
        echo_count = max(echo_indices) + 1

        def select_value(values: tuple[float, ...], echo: int, *, shared: bool) -> float | None:
            if len(set(values)) == 1 and (shared or echo == 0):
                value = values[0]
            # Several values for one echo belong to a counter that the header does not name.
            elif echo < len(values) and (echo_count > 1 or len(echo_indices) == 1):
                value = values[echo]
            else:
                return None
            return value if 0 < value < math.inf else None

        return tuple(
            VolumeMetadata(
                echo_number=echo + 1,
                temporal_index=None if time is None else time + 1,
                echo_time_ms=select_value(self.echo_times_ms, echo, shared=False),
                repetition_time_ms=select_value(self.repetition_times_ms, echo, shared=True),
                flip_angle_deg=select_value(self.flip_angles_deg, echo, shared=True),
            )
            for echo, time in zip(echo_indices, time_indices, strict=True)
        )
