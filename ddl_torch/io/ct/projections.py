"""A measured CT scan in any format, as line integrals that are read a few rows at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from numbers import Real
from os import PathLike
from pathlib import Path

import numpy as np

from ddl_torch.errors import InputError
from ddl_torch.io.arrays.containers import find_array
from ddl_torch.io.arrays.image_stacks import open_stack
from ddl_torch.io.arrays.lazy_array import LazyArray, parse_axis_names, wrap_array
from ddl_torch.io.ct.angles import Angles, read_angles
from ddl_torch.io.ct.flat_field import FlatField, has_counts_without_air, looks_like_counts
from ddl_torch.io.ct.formats import Placement, ScanLayout, read_layout
from ddl_torch.io.ct.options import Beam, SinogramOptions
from ddl_torch.io.files import limits
from ddl_torch.io.files.opening import AnyPath, require_existing_path, require_finite
from ddl_torch.messages import WarningMessage

_AXIS_ORDER = ("row", "view", "bin")
_AXIS_ALIASES = {
    **dict.fromkeys(("view", "angle", "theta", "theta_white", "theta_dark"), "view"),
    **dict.fromkeys(("bin", "column", "x"), "bin"),
    **dict.fromkeys(("row", "slice", "y"), "row"),
}
_AXES_USAGE = "view, bin and, if present, row, once each, as in view,row,bin"
# Each read of compressed projections decodes them all, so reads are large.
_RAY_CHUNK_SIZE = 1 << 26
_SAMPLE_ROW_COUNT, _MIN_PLAUSIBLE_VIEW_COUNT = 8, 10
_MAX_INFINITE_FRACTION = 1 / 3


@dataclass(frozen=True, eq=False, kw_only=True)
class Projections:
    """An open CT scan.

    Attributes:
        path: Its file or directory.
        format: The name of the file format.
        data: All stored values, (row, view, bin).
        rows: The selected rows of `data`.
        angles_deg: The angle of each view, (views,).
        settings: The options, completed by `recorded`. `beam` is always set.
        recorded: The settings that the file records.
        flat_field: The conversion of counts, or None if `data` holds line integrals.
        files: Every file that is read.
        notes: Messages about what was assumed.
        placement: The images' directions and centre in the patient, if the file states them.
        sample: The line integrals of a few rows, (row, view, bin), to estimate the axis from.
            Like the blocks, they may hold +inf.
    """

    path: Path
    format: str
    data: LazyArray
    rows: range
    angles_deg: np.ndarray
    settings: SinogramOptions
    recorded: SinogramOptions
    flat_field: FlatField | None
    files: tuple[Path, ...]
    notes: tuple[str, ...] = ()
    placement: Placement | None = None
    sample: np.ndarray

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.rows), self.data.shape[1], self.data.shape[2]

    def blocks(self) -> Iterator[np.ndarray]:
        """Yield float32 line integrals of consecutive rows, as (row, view, bin).

        Stored line integrals that are infinite are yielded as +inf. All other values are finite.

        Raises:
            InputError: If the data hold NaN, or infinite values that cannot be masked.
        """
        step = max(1, _RAY_CHUNK_SIZE // (self.shape[1] * self.shape[2]))
        data = (
            self.data
            if self.data.supports_partial_reads
            else wrap_array(self.path, "", self.data.read())
        )
        for first in range(0, len(self.rows), step):
            rows = _range_to_slice(self.rows[first : first + step])
            values = _read_rows(data, rows, self.settings, is_counts=bool(self.flat_field))
            yield (
                self.flat_field.convert_to_line_integrals(values, rows)
                if self.flat_field
                else values
            )

    def describe_repairs(self) -> list[str]:
        """Return messages about the dead pixels and empty rays of the blocks read so far."""
        if not (field := self.flat_field):
            return []
        dead = "detector pixels that see no beam, filled in from their neighbours"
        starved = "rays without counts, raised to keep the logarithm finite"
        messages = [WarningMessage(f"{dead}: {field.dead_pixel_count:,}")] * bool(
            field.dead_pixel_count
        )
        return [
            *messages,
            *[f"{starved}: {field.starved_ray_count:,}"] * bool(field.starved_ray_count),
        ]


def read_projections(
    path: AnyPath,
    options: SinogramOptions | None = None,
    *,
    axes: str | None = None,
    key: str | None = None,
) -> Projections:
    """Open and check a CT scan.

    Args:
        path: A file, or a directory or zip file of projections.
        options: Values that override or complete what it records.
        axes: The order of its axes, such as "view,row,bin".
        key: The name of the array, in a file that holds several.

    Raises:
        InputError: If the geometry is incomplete, or the data do not fit it.
    """
    path, options = require_existing_path(path), options or SinogramOptions()
    layout = read_layout(path, options, key)
    notes = list(layout.notes)
    angle_source = layout.angles if options.angles is None else options.angles
    _check_array(layout.data)
    angles = read_angles(angle_source, layout.arrays, path)
    stated_axes = axes or layout.axes
    names = (
        parse_axis_names(layout.data, stated_axes, _AXIS_ALIASES, _AXES_USAGE)
        if stated_axes
        else _infer_axis_order(layout, angles)
    )
    if not stated_axes:
        notes.append(f"the axes are taken as {','.join(names)}; --axes names another order")
    row_count, view_count, bin_count = layout.data.reorder_axes(names, _AXIS_ORDER).shape
    limits.DETECTOR_SIZE.check(max(row_count, view_count, bin_count), path)
    limits.SLICE_PIXELS.check(view_count * bin_count, path)
    if angles.count not in (None, view_count):
        raise InputError(
            f"{path}: {angles.label} lists {angles.count} angles but the sinogram has {view_count} "
            f"views of {bin_count} bins; store one angle a view, and views before bins, or use "
            "--axes."
        )
    degrees, angle_notes = angles.to_degrees(view_count, bool(options.radians), path)
    scan = create_projections(path, replace(layout, notes=tuple(notes)), options, names, degrees)
    if not stated_axes and _looks_transposed(scan.sample, scan.data, scan.settings.beam):
        raise InputError(
            f"{path} does not look like {','.join(names)}; name its order with --axes, perhaps "
            f"{','.join(names[::-1]) if len(names) == 2 else 'row,view,bin'}."
        )
    files = list(scan.files)
    if (
        isinstance(angle_source, str | PathLike)
        and angles.count
        and not find_array(layout.arrays, str(angle_source))
    ):
        files.append(Path(angle_source))
    return replace(scan, files=tuple(dict.fromkeys(files)), notes=(*scan.notes, *angle_notes))


def create_projections(
    path: Path, layout: ScanLayout, options: SinogramOptions, names: list[str], degrees: np.ndarray
) -> Projections:
    """Select the rows of a stored or in-memory scan, and set up its flat-field correction.

    Args:
        path: The name of the scan in error messages.
        layout: Its data, any flats and darks, and its recorded settings.
        options: Values that override or complete those settings. `options.angles` is not read.
        names: The axes of `layout.data`, from "row", "view" and "bin".
        degrees: The angle of each view, (views,).
    """
    settings, notes = options.merge_with_recorded(layout.settings), list(layout.notes)
    data = layout.data.reorder_axes(names, _AXIS_ORDER)
    row_count = data.shape[0]
    rows = range(row_count)[options.rows or slice(None)]
    if not rows or rows.step < 0:
        raise InputError(f"{path}: --rows must choose among rows 0 to {row_count - 1}, in order.")
    settings = replace(settings, beam=_select_beam(options, settings, row_count, path))
    if settings.beam == "cone" and not (options.beam or layout.settings.beam):
        notes.append("the rows are taken as one cone beam; --beam fan makes them separate slices")

    sample_rows = _range_to_slice(_select_sample_rows(rows, row_count, settings))
    field = _create_flat_field(layout, options, names, data)
    sample = _read_rows(data, sample_rows, settings, is_counts=bool(field))
    if field:
        notes.append(f"counts become line integrals by {_describe_flat_field(field)}")
        _check_levels(sample, field, sample_rows, path)
        sample = replace(field).convert_to_line_integrals(sample, sample_rows)
        if settings.photons is None and (photons := field.estimate_photons(sample_rows)):
            settings = replace(settings, photons=photons)
            notes.append(f"the flats are as noisy as {photons:,.0f} photons a ray")
    elif options.flats != "none":
        _reject_raw_counts(_drop_saturated_views(sample[len(sample) // 2][None])[0], path)
    frames = (field.flats, field.darks) if field else ()
    arrays = [array for array in (data, *frames) if isinstance(array, LazyArray)]
    files = [file for array in arrays for file in (array.path, *array.files)]
    return Projections(
        path=path,
        format=layout.format,
        data=data,
        rows=rows,
        angles_deg=degrees,
        settings=settings,
        recorded=layout.settings,
        flat_field=field,
        files=tuple(dict.fromkeys(files)),
        notes=tuple(notes),
        placement=layout.placement,
        sample=sample,
    )


def _range_to_slice(rows: range) -> slice:
    return slice(rows.start, rows.stop, rows.step)


def _read_rows(
    data: LazyArray, rows: slice, settings: SinogramOptions, *, is_counts: bool
) -> np.ndarray:
    with np.errstate(over="ignore"):
        values = np.array(data.read(rows), np.float32, order="C")
    if is_counts:
        require_finite(values, data.path)
    elif not np.isfinite(values).all():
        _check_infinite_rays(values, settings, data.path)
        values[np.isinf(values)] = np.inf  # Opposite signs would sum to NaN.
    return values


def _check_infinite_rays(values: np.ndarray, settings: SinogramOptions, path: Path) -> None:
    """Raise `InputError` unless the non-finite line integrals in `values` can be masked."""
    if np.isnan(values).any():
        raise InputError(f"{path} holds NaN values; replace them with numbers.")
    is_cone, row_fractions = settings.beam == "cone", np.isinf(values).mean((1, 2))
    # A cone's dead row is interpolated from other rows, whereas slices are independent.
    fraction = row_fractions.mean() if is_cone else row_fractions.max()
    if fraction > _MAX_INFINITE_FRACTION:
        raise InputError(
            f"{path} holds infinite values in {fraction:.0%} of the rays of "
            f"{'some detector rows' if is_cone else 'a slice'}, and at most "
            f"{_MAX_INFINITE_FRACTION:.0%} can be masked; replace them with numbers."
        )
    if settings.keep_bad_rays:
        raise InputError(
            f"{path} holds infinite values; omit --keep-bad-rays to mask them, or replace them "
            "with numbers."
        )


def _drop_saturated_views(sample: np.ndarray) -> np.ndarray:
    """Return (row, view, bin) `sample` without the lost views that would dominate its statistics.

    These are mostly infinite, or clipped at a value far above the other views. Any other infinite
    ray becomes 0.
    """
    if (is_infinite := np.isinf(sample)).any():
        fractions = is_infinite.mean((0, 2))
        sample = np.where(is_infinite, 0, sample)[:, fractions <= fractions.min() + 0.5]
    is_clipped = ((sample == sample.max(2, keepdims=True)).mean(2) > 0.25).any(0)
    if is_clipped.all() or not is_clipped.any():
        return sample
    masses = sample.mean((0, 2), dtype=np.float64)
    return sample[:, ~(is_clipped & (masses > 3 * np.abs(masses[~is_clipped]).max()))]


def _check_array(data: LazyArray) -> None:
    if data.dtype.kind not in "iuf":
        raise InputError(f"{data.path}: {data.label} is {data.dtype}; store real numbers.")
    if 0 in data.shape or len(data.shape) < 2 or len(data.squeezed_shape) > 3:
        raise InputError(
            f"{data.path}: {data.label} has shape {data.shape}; "
            "store (view, bin) or (slice, view, bin)."
        )


def _infer_axis_order(layout: ScanLayout, angles: Angles) -> list[str]:
    """Return the axis order that the number of angles implies, or else the format's default."""
    data = layout.data
    lengths = data.squeezed_shape if len(data.squeezed_shape) > 1 else data.shape[-2:]
    is_2d = len(lengths) == 2
    orders = ["view,bin", "bin,view"] if is_2d else ["view,row,bin", "row,view,bin", "row,bin,view"]
    matching_orders = [order for order, n in zip(orders, lengths, strict=True) if n == angles.count]
    if len(matching_orders) == 1:
        return matching_orders[0].split(",")
    if is_2d or "pages" in data.attributes or (angles.count and not matching_orders):
        return orders[0].split(",")
    raise InputError(
        f"{data.path} has shape {data.shape}; name its order with --axes: view,row,bin for "
        "projections, or row,view,bin for sinograms."
    )


def _select_beam(
    options: SinogramOptions, settings: SinogramOptions, row_count: int, path: Path
) -> Beam:
    to_axis, to_detector = settings.source_to_axis_mm, settings.source_to_detector_mm
    beam = options.beam or ("cone" if options.row_mm and to_axis else settings.beam)
    if beam == "parallel" or not (beam or to_axis or to_detector):
        return "parallel"
    if to_axis is None or to_detector is None:
        raise InputError(
            f"{path} has {'half a' if to_axis or to_detector else 'no'} fan geometry; give both "
            "source_to_axis_mm and source_to_detector_mm, or neither for a parallel beam."
        )
    if to_detector < to_axis:
        raise InputError(
            f"{path}: source_to_detector_mm is less than source_to_axis_mm; "
            "measure both from the source."
        )
    return beam or ("cone" if row_count > 1 else "fan")


def _select_sample_rows(rows: range, row_count: int, settings: SinogramOptions) -> range:
    """Select rows across a stack, or in a cone only those near the source's plane."""
    if settings.beam != "cone":
        step = -(-len(rows) // _SAMPLE_ROW_COUNT)
        return rows[(len(rows) - 1) % step // 2 :: step]
    pitch = settings.row_mm or settings.detector_mm or 1
    central_row = (row_count - 1) / 2 - (settings.row_offset_mm or 0) / pitch
    nearest = min(range(len(rows)), key=lambda index: abs(rows[index] - central_row))
    radius = min(_SAMPLE_ROW_COUNT // 2, len(rows) // 16)
    return rows[max(nearest - radius, 0) : nearest + radius + 1]


def _create_flat_field(
    layout: ScanLayout, options: SinogramOptions, names: list[str], data: LazyArray
) -> FlatField | None:
    def resolve_frames(
        option: AnyPath | float | None, recorded: LazyArray | None
    ) -> LazyArray | float | None:
        if isinstance(option, Real):
            return float(option)
        if option is not None and option != "none":
            recorded = find_array(layout.arrays, str(option)) or open_stack(Path(str(option)))
        return _arrange_frames(recorded, names, data) if recorded and option != "none" else None

    flats = resolve_frames(options.flats, layout.flats)
    if flats is not None:
        return FlatField(flats, resolve_frames(options.darks, layout.darks) or 0.0)
    if options.darks not in (None, "none"):
        raise InputError(f"{data.path}: --darks needs --flats.")
    return None


def _arrange_frames(frames: LazyArray, names: list[str], data: LazyArray) -> LazyArray:
    """Arrange flats or darks as (row, frame, bin), from the data's order, images or one frame."""
    rows, _, bins = data.shape
    stated_axes = frames.attributes.get("axes")
    orders = (
        [parse_axis_names(frames, stated_axes, _AXIS_ALIASES, _AXES_USAGE)] if stated_axes else []
    )
    orders += [names, ["view", "row", "bin"], [name for name in names if name != "view"]]
    for order in (*orders, ["row", "bin"], ["view", "bin"], ["bin"]):
        if frames.dtype.kind in "iuf" and len(order) in (
            len(frames.shape),
            len(frames.squeezed_shape),
        ):
            arranged_frames = frames.reorder_axes(order, _AXIS_ORDER)
            if (
                arranged_frames.shape[::2] == (rows, bins)
                and 0 < arranged_frames.shape[1] <= limits.DETECTOR_SIZE.maximum
            ):
                return arranged_frames
    raise InputError(
        f"{frames.path}: {frames.name or 'a flat or dark'} is {frames.dtype} {frames.shape}, but "
        f"the detector has {rows} rows of {bins} bins; give frames of that size."
    )


def _describe_flat_field(field: FlatField) -> str:
    def describe_frames(frames: LazyArray | float, name: str) -> str:
        if isinstance(frames, LazyArray):
            return f"{frames.shape[1]} {name}{'s' * (frames.shape[1] > 1)}"
        return f"a {name} level of {frames:g}" if frames else f"no {name}s"

    return f"{describe_frames(field.flats, 'flat')} and {describe_frames(field.darks, 'dark')}"


def _check_levels(counts: np.ndarray, field: FlatField, rows: slice, path: Path) -> None:
    dark, beam = field.compute_levels(rows)
    level = float(np.median(beam))
    if not 0 < level < np.inf:
        raise InputError(
            f"{path}: the flats are no brighter than the darks; check --flats and --darks."
        )
    brightest = float(np.quantile(counts - dark, 0.999)) / level
    if not 0.003 < brightest < 10:
        raise InputError(
            f"{path}: the data reach {brightest:.2g} times the flats, so they are not the same "
            "counts; use --flats none for line integrals, or --flats 1 --darks 0 for transmission."
        )


def _reject_raw_counts(views: np.ndarray, path: Path) -> None:
    if looks_like_counts(views):
        raise InputError(
            f"{path}: sinogram is brightest in the air at its edges, like raw counts; give "
            f"--flats FILE or the air's level, --flats {np.median(views[:, [0, -1]].max(1)):.6g}, "
            "or store line integrals, -log(counts / unattenuated counts). If it holds them "
            "already, add --flats none."
        )
    if has_counts_without_air(views):
        raise InputError(
            f"{path}: sinogram holds integers around {np.median(views):.6g} and no air near 0, "
            "like raw counts of an object wider than the detector; give the open beam with "
            "--flats FILE or --flats LEVEL. If it holds line integrals, add --flats none."
        )


def _looks_transposed(sample: np.ndarray, data: LazyArray, beam: Beam | None) -> bool:
    """Return whether the axis that is taken for views looks like bins or slices."""
    rows, views, _ = data.shape
    if views < min(rows, _MIN_PLAUSIBLE_VIEW_COUNT):
        return True
    sample = _drop_saturated_views(sample)
    masses = sample.mean(2, dtype=np.float64)
    view_masses = masses.mean(0)
    if view_masses.max() <= sample.mean(0).std():  # The scan shows no object.
        return False
    # Most views have the same sum; the few others may be lost views.
    lower, median, upper = np.quantile(view_masses, [0.2, 0.5, 0.7])
    is_constant_across_views = upper - lower < 0.2 * median and median > 0.01 * view_masses.max()
    end_mass = max(view_masses[0], view_masses[-1])
    if end_mass < 0.1 * view_masses.max() and not (
        is_constant_across_views and end_mass > median / 2
    ):
        return True
    # Parallel views of an untruncated object have equal sums, and its slices do not.
    is_untruncated = beam == "parallel" and sample[..., [0, -1]].mean() < 0.02 * view_masses.mean()
    is_constant_across_rows = len(sample) > 2 and masses.std(0).mean() < 0.2 * view_masses.std()
    return bool(
        is_untruncated
        and is_constant_across_rows
        and not is_constant_across_views
        and view_masses.std() > 0.1 * view_masses.mean()
    )
