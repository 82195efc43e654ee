"""The pipeline from an input's slices to measurements, and from their solutions to images."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ddl_torch.errors import InputError, prefix_errors_with_path
from ddl_torch.inference.mri.options import KspaceOptions
from ddl_torch.inference.slabs import iterate_slabs
from ddl_torch.io import Scan, SinogramOptions, detect_input_kind
from ddl_torch.io.ct.options import format_flag
from ddl_torch.messages import WarningMessage
from ddl_torch.methods import Method
from ddl_torch.tasks import Measurement

Solve = Callable[[Measurement], Tensor]

# A solver holds about 20 copies of one slice, which must fit in 4 GB.
_MAX_PIXEL_COUNT = 6144**2


def resolve_input_kind(
    path: Path, sinogram: SinogramOptions, kspace: KspaceOptions, axes: str | None, key: str | None
) -> str:
    """Detect the kind of an input file, and check that the options apply to it.

    Args:
        path: The input file or directory.
        sinogram: The CT options. Any that is set makes a real array a sinogram.
        kspace: The MRI options.
        axes: The order of a raw array's axes, if it is given.
        key: The name of the array in a container, if it is given.

    Returns:
        "image", "sinogram" or "kspace".

    Raises:
        InputError: If an option belongs to another kind of input.
    """
    option_names = sinogram.list_specified_names()
    kind = detect_input_kind(path, key=key, axes=axes, has_geometry=bool(option_names))
    if kind == "kspace" and option_names:
        raise InputError(
            f"{path}: {format_flag(option_names[0])} is for CT scans, and this is k-space."
        )
    if kind != "kspace" and (flags := kspace.list_flags()):
        raise InputError(f"{path}: {flags[0]} is for k-space, and this file is not complex.")
    if kind == "image" and (axes is not None or key is not None):
        raise InputError(
            f"{path}: {'--key' if axes is None else '--axes'} is for raw data; this file is not "
            "complex, and a sinogram needs --angles."
        )
    return kind


def resolve_device(name: str | torch.device | None, label: str) -> torch.device:
    """Return a device that is available.

    Args:
        name: Any torch device. None selects CUDA if it is available, and else the CPU.
        label: The flag or argument that `name` came from, for the error message.
    """
    try:
        default = "cuda" if torch.cuda.is_available() else "cpu"
        return torch.empty(0, device=name or default).device
    except RuntimeError, AssertionError, TypeError:
        raise InputError(f"{label}{name} is not available here.") from None


class Source[T](ABC):
    """A stream of input slices, which are reconstructed in slabs of consecutive ones.

    Args:
        header: The shape, units and geometry of the resulting images.
    """

    # Batches of slices project faster, but beyond this many pixels they only cost memory.
    batch_pixel_count = 1 << 19

    def __init__(self, header: Scan) -> None:
        self.header = header
        self._range_warnings: list[str] = []
        self.check_slice_size("the result", *header.shape[1:])

    def check_slice_size(self, description: str, rows: int, columns: int) -> None:
        """Raise an `InputError` if a slice is too large to solve in memory.

        Args:
            description: What has this size, as the subject of the message.
            rows: The height in pixels.
            columns: The width in pixels.
        """
        if rows * columns > _MAX_PIXEL_COUNT:
            raise InputError(
                f"{self.header.path}: {description} would have {rows} x {columns} pixels a slice, "
                f"above the limit of {_MAX_PIXEL_COUNT:,}."
            )

    @abstractmethod
    def read_slices(self) -> Iterable[T]:
        """Read and preprocess the input slices, one volume after another."""

    @abstractmethod
    def reconstruct_slab(self, slab: list[T], solve: Solve) -> Iterable[np.ndarray]:
        """Reconstruct consecutive slices of one volume.

        Args:
            slab: Items of `read_slices`.
            solve: Maps a measurement to its images.

        Returns:
            A (rows, columns[, channels]) image for each slice, in the header's units.
        """

    @abstractmethod
    def create_messages(self) -> list[str]:
        """Return the notes and warnings about the input, once all slices are read."""

    def write_auxiliary_outputs(self, output: Path) -> AbstractContextManager[None]:
        """Return a context that writes other requested files, and keeps them if its body succeeds.

        Args:
            output: The main output, which the body writes.
        """
        return nullcontext()

    @property
    def input_slice_count(self) -> int:
        """The number of items of `read_slices`, over all volumes."""
        return self.header.shape[0]

    def apply_method(self, method: Method) -> Iterator[np.ndarray]:
        """Reconstruct the input a few slices at a time, without gradients.

        Args:
            method: A method in evaluation mode, on the source's device.

        Yields:
            A (rows, columns[, channels]) image for each slice of `header`, in its units.
        """

        @torch.no_grad()
        def solve(measurement: Measurement) -> Tensor:
            if not self._range_warnings and measurement.scale.any():
                self._range_warnings = method.check_training_range(measurement)
            return method.solve(measurement)

        return self.reconstruct_slices(solve, method.depth)

    def collect_messages(self) -> list[str]:
        """Return the notes and warnings about the input and the method, after `apply_method`."""
        return [*self.create_messages(), *map(WarningMessage, self._range_warnings)]

    def reconstruct_slices(self, solve: Solve, depth: int) -> Iterator[np.ndarray]:
        """Reconstruct all slices, in overlapping slabs that stay within one volume.

        Args:
            solve: Maps a measurement to its images.
            depth: Each slice is solved with `depth - 1` neighbours on either side.

        Yields:
            A (rows, columns[, channels]) image for each slice of `header`, in its units.
        """
        slice_count, (rows, columns) = self.input_slice_count, self.header.shape[1:]
        slab_size, slices = self.batch_pixel_count // (rows * columns), iter(self.read_slices())
        for volume_index in range(self.header.volumes):
            # The last volume exhausts the reader, which verifies its checksum at the end.
            is_last = volume_index == self.header.volumes - 1
            volume = slices if is_last else islice(slices, slice_count // self.header.volumes)
            for slab, kept_slices in iterate_slabs(volume, slab_size, depth - 1):
                with prefix_errors_with_path(self.header.path):
                    images = list(self.reconstruct_slab(slab, solve))
                yield from images[kept_slices]
