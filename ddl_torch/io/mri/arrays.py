"""Centred k-space stored as one array, with zeros where nothing was measured."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched
from pathlib import Path

import numpy as np

from ddl_torch.errors import InputError
from ddl_torch.io.arrays import cfl
from ddl_torch.io.arrays.containers import select_array
from ddl_torch.io.arrays.lazy_array import LazyArray, wrap_array
from ddl_torch.io.files import limits
from ddl_torch.io.files.opening import join_truncated
from ddl_torch.io.metadata import VolumeMetadata
from ddl_torch.io.mri.axes import (
    AXES,
    VOLUME_AXES,
    convert_to_complex,
    has_complex_pairs,
    infer_bart_axes,
    infer_matlab_axes,
    infer_numpy_axes,
    list_bart_spatial_dims,
    map_to_bart_dims,
)
from ddl_torch.io.mri.grid import Grid, GridAxis, Oversampling, X, Y, Z, is_contiguously_sampled
from ddl_torch.io.mri.layout_checks import (
    MIN_PARTITION_COUNT,
    diagnose_layout,
    has_partition_profile,
)
from ddl_torch.io.mri.raw_scan import Block, RawScan, create_raw_scan
from ddl_torch.io.mri.sample_power import remove_rounding_error
from ddl_torch.io.scan import Scan, create_blank_scan
from ddl_torch.messages import WarningMessage

_TRAJECTORY_NAME = re.compile(r"(^|[/_])(k?traj(ectory|ectories)?|dcf)($|[/_])", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class ArrayScan(RawScan):
    """A plain array, whose results are written on its own axes.

    Undersampled 3D k-space is solved in slices along an axis without gaps, which need not be z.
    `header` and `slices()` follow that axis, and `output_header` has slices along z.

    Attributes:
        grid: The k-space grid of one block.
        bart_layout: The dimensions of a .cfl output, which are those of a .cfl input.
    """

    grid: Grid
    bart_layout: cfl.Layout

    @property
    def output_header(self) -> Scan:
        """The header of the images that `reslice` yields."""
        order = np.argsort([self.grid.slice_axis, *self.grid.plane_axes])
        depth, rows, columns = (axis.cropped_size for axis in self.grid.axes)
        shape = (
            self.shape[0] // self.grid.axes[self.grid.slice_axis].cropped_size * depth,
            rows,
            columns,
        )
        slice_spacing, height, width = (self.header.spacing_mm[axis] for axis in order)
        origin = create_blank_scan(shape, (slice_spacing, height, width)).origin
        return replace(
            self.header,
            shape=shape,
            spacing_mm=(slice_spacing, height, width),
            origin=origin,
            bart_layout=self.bart_layout,
            slice_thickness_mm=slice_spacing if self.header.spacing_known else None,
        )

    def with_spacing(self, voxel_mm: float | tuple[float, float, float]) -> RawScan:
        """Set the spacing as `RawScan.with_spacing` does, but on the axes of `output_header`.

        Args:
            voxel_mm: The spacing in mm along (z, y, x), or one value for all three.

        Returns:
            A copy with the new spacing.
        """
        spacing = np.broadcast_to(voxel_mm, 3)[[self.grid.slice_axis, *self.grid.plane_axes]]
        return super().with_spacing(tuple(spacing))

    def reslice(self, results: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """Convert results from the slice axis of the solver to slices along z.

        Args:
            results: A (..., rows, columns) array for each item of `slices()`.

        Yields:
            (..., y, x) arrays, in the order of `output_header`.
        """
        if self.grid.slice_axis == Z:
            yield from results
            return
        for block in batched(
            results, self.grid.axes[self.grid.slice_axis].cropped_size, strict=True
        ):
            yield from np.moveaxis(np.stack(block, self.grid.slice_axis - 3), -3, 0)


def select_kspace_array(
    path: Path, arrays: Mapping[str, LazyArray], key: str | None
) -> tuple[LazyArray, list[str]]:
    """Select the k-space array in a container file.

    Args:
        path: The file, for messages.
        arrays: Its arrays by name.
        key: The name to select. None selects "kspace", or else the only complex array.

    Returns:
        The array, and a note that lists any ignored arrays.

    Raises:
        InputError: The selection is ambiguous, or the file holds a non-Cartesian trajectory.
    """
    multidimensional = {
        name: array for name, array in arrays.items() if len(array.squeezed_shape) > 1
    }
    complex_arrays = {
        name: array
        for name, array in multidimensional.items()
        if array.dtype.kind == "c" or has_complex_pairs(array)
    }
    if key is None and "kspace" in multidimensional:
        key = "kspace"
    selected = select_array(path, complex_arrays if complex_arrays and key is None else arrays, key)
    for name, array in multidimensional.items():
        is_trajectory = name != selected.name and _TRAJECTORY_NAME.search(name)
        if is_trajectory and not _is_cartesian(array):
            raise InputError(
                f"{path} holds radial, spiral or other non-Cartesian data, as its array {name} "
                "shows; only Cartesian data are read, so grid them first, as with `bart nufft`."
            )
    ignored_names = [name for name in multidimensional if name != selected.name]
    return selected, [
        f"{selected.name} is read, and not {join_truncated(ignored_names)}"
    ] if ignored_names else []


def _is_cartesian(trajectory: LazyArray) -> bool:
    """Test whether a trajectory has only about as many distinct coordinates as an axis."""
    return len(np.unique(trajectory.read())) <= 4 * math.sqrt(math.prod(trajectory.shape)) + 16


def open_array_scan(
    array: LazyArray,
    format: str,
    axes: str | None,
    oversampling: Oversampling,
    notes: list[str],
    *,
    keep_kspace: bool = False,
) -> ArrayScan:
    """Open a plain array as centred k-space, and correct deviations from that layout.

    Args:
        array: Complex k-space, or pairs of real and imaginary parts.
        format: "BART", "MATLAB", "NumPy" or "HDF5", which determines the default axis order.
        axes: The value of `--axes`, or None to infer the order.
        oversampling: The factor of the readout, those of (y, x), or None for no cropping.
        notes: Earlier messages to include in the scan's notes.
        keep_kspace: Whether to only warn where the array would be padded or shifted.

    Returns:
        The lazy scan.

    Raises:
        InputError: The array is empty or not Cartesian k-space, or its axes are ambiguous.
    """
    path = array.path
    if 0 in array.shape:
        raise InputError(f"{path} is an empty array; give measured k-space.")
    if array.dtype.kind != "c":
        notes = [*notes, "pairs of numbers are taken as real and imaginary parts"]
    spatial_dims = list_bart_spatial_dims(array) if format == "BART" else []
    array, names = convert_to_complex(array, axes, (*VOLUME_AXES, *AXES))
    if names is None:
        names = {"BART": infer_bart_axes, "MATLAB": infer_matlab_axes}.get(
            format, infer_numpy_axes
        )(array)
        if len(names) > 2 and format != "BART":
            notes = [*notes, f"the axes are taken as ({', '.join(names)})"]
    array = array.reorder_axes(names, (*VOLUME_AXES, *AXES))
    *volume_shape, slice_count, coil_count = array.shape[:-3]
    limits.FILE_COUNT.check(slice_count * math.prod(volume_shape), path)
    grid = Grid(tuple(GridAxis(size, size) for size in array.shape[-3:]))
    grid.validate_size(path, coil_count, math.prod(array.shape))

    seekable_array = _ensure_random_access(array)
    middle_block = _read_block(seekable_array, (0, 0, 0, slice_count // 2))
    correction, messages = diagnose_layout(middle_block, path, keep_kspace=keep_kspace)
    notes = notes + messages
    if axes is None and format != "BART" and not correction.transformed_axes:
        notes += _warn_of_partitions(seekable_array, names)
    sizes = np.add(array.shape[-3:], np.sum(correction.padding, 1)).tolist()
    grid = Grid(tuple(GridAxis(size, size) for size in sizes))

    def read_blocks(source: LazyArray) -> Iterator[Block]:
        return (
            (correction.correct_block(block), None) for block, _ in iterate_array_blocks(source)
        )

    if sizes[Z] > 1 or oversampling is not None:
        grid, axis_notes = _infer_grid_axes(path, read_blocks(seekable_array), grid, oversampling)
        notes = notes + axis_notes
    elif max(sizes[Y:]) >= 1.7 * min(sizes[Y:]):
        notes = [*notes, "one axis is much longer; if it is oversampled, give --oversampling 2"]
    scan = create_raw_scan(
        array.files or (path,),
        format,
        grid,
        partial(read_blocks, array),
        block_count=slice_count,
        coil_count=coil_count,
        notes=notes,
        volume_count=math.prod(volume_shape),
        volume_metadata=_list_volume_metadata(*volume_shape),
    )
    dims = map_to_bart_dims(names, spatial_dims)
    outer_dims = (dims[name] for name in (*VOLUME_AXES, "slice"))
    outer_axes = tuple(zip(outer_dims, array.shape[:-4], strict=True))
    layout = cfl.Layout(outer_axes, (dims["z"], dims["y"], dims["x"]), grid.axes[Z].cropped_size)
    return ArrayScan(**vars(scan), grid=grid, bart_layout=layout)


def iterate_array_blocks(array: LazyArray) -> Iterator[Block]:
    """Read an array block by block, and zero the rounding error in unmeasured samples.

    Args:
        array: k-space arranged as `AXES`, after any outer axes.

    Returns:
        An iterator of (coil, z, y, x) complex64 blocks, each with None as its reference.
    """
    array = _ensure_random_access(array)
    return ((_read_block(array, index), None) for index in np.ndindex(array.shape[:-4]))


def _ensure_random_access(array: LazyArray) -> LazyArray:
    return (
        array if array.supports_partial_reads else wrap_array(array.path, array.name, array.read())
    )


def _read_block(array: LazyArray, index: tuple[int, ...]) -> np.ndarray:
    part = array.read(*(slice(start, start + 1) for start in index))[(0,) * len(index)]
    with np.errstate(over="ignore"):  # infinite values are rejected later
        return remove_rounding_error(np.asarray(part, np.complex64))


def _list_volume_metadata(
    repetition_count: int, time_count: int, echo_count: int
) -> tuple[VolumeMetadata, ...]:
    frame_count = repetition_count * time_count
    if frame_count == echo_count == 1:
        return ()
    return tuple(
        VolumeMetadata(
            echo_number=echo + 1 if echo_count > 1 else None,
            temporal_index=frame + 1 if frame_count > 1 else None,
        )
        for frame, echo in np.ndindex(frame_count, echo_count)
    )


def _warn_of_partitions(array: LazyArray, names: list[str]) -> list[str]:
    """Check the axes that were assumed to count coils and slices for the profile of kz."""

    def compute_energies(index: int) -> np.ndarray:
        """Return the energy of each coil of a slice, in the central quarter of each axis."""
        centre = (slice(3 * length // 8, 5 * length // 8 + 1) for length in array.shape[-3:])
        part = array.read(*[slice(0, 1)] * 3, slice(index, index + 1), slice(None), *centre)
        with np.errstate(over="ignore"):  # infinite values are rejected later
            return np.square(abs(part[0, 0, 0, 0]), dtype=float).sum((1, 2, 3))

    slice_count = array.shape[-5]
    by_slice = np.full(slice_count, np.nan)
    if slice_count >= MIN_PARTITION_COUNT:
        for index in {0, *range(slice_count // 2 - 2, slice_count // 2 + 3), slice_count - 1}:
            by_slice[index] = compute_energies(index).sum()
    for name, energies in (("coil", compute_energies(slice_count // 2)), ("slice", by_slice)):
        if has_partition_profile(energies):
            suggested = ["z" if other == name else other for other in names]
            if "coil" not in suggested:
                suggested = ["coil" if other == "slice" else other for other in suggested]
            return [
                WarningMessage(
                    f"the axis that is taken as {name}s peaks at its middle, as the partitions of "
                    f"3D k-space do; if it counts partitions, give --axes {','.join(suggested)}"
                )
            ]
    return []


def _infer_grid_axes(
    path: Path, block_stream: Iterable[Block], grid: Grid, factors: Oversampling
) -> tuple[Grid, list[str]]:
    """Infer the slice and readout axes from the pattern of zeros, since there is no header."""
    contiguous_axes = [Z, Y, X]
    for block, _ in block_stream:
        sampled = np.asarray(block.any(0))
        contiguous_axes = [
            axis for axis in contiguous_axes if is_contiguously_sampled(sampled, axis)
        ]
    if not contiguous_axes:
        raise InputError(
            f"{path} is 3D k-space with gaps along every axis, which is not read; "
            "if one axis counts slices or coils, name the order with --axes."
        )
    grid = replace(grid, slice_axis=contiguous_axes[0])
    if factors is None:
        return grid, []
    if isinstance(factors, tuple):
        factor_by_axis = (1.0, *factors)  # the factors apply to y and x, whatever the slice axis
        readout = max(contiguous_axes[1:], key=factor_by_axis.__getitem__, default=None)
        grid = replace(grid, slice_axis=Z).apply_oversampling(factors)
        return replace(grid, slice_axis=contiguous_axes[0], readout=readout), []
    candidates = [axis for axis in contiguous_axes if grid.axes[axis].size > 1]
    reason = "it is fully sampled" if len(candidates) == 1 else "it is longest"
    candidates = candidates or list(grid.plane_axes)
    longest = max(grid.axes[axis].size for axis in candidates)
    readout, *tied = (axis for axis in candidates if grid.axes[axis].size == longest)
    if tied and factors != 1:
        raise InputError(
            f"{path} does not show which axis is the readout; "
            f"give --oversampling for both y and x, as in 1,{factors:g}."
        )
    grid = replace(grid, readout=readout).apply_oversampling(factors)
    grid = replace(grid, readout=readout if readout in contiguous_axes else None)
    return grid, [f"{'zyx'[readout]} is taken as the readout, as {reason}"]
