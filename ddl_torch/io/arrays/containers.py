"""Files that hold several named arrays: .npz, MATLAB and HDF5. Loading them runs no code."""

import math
import zipfile
from collections.abc import Iterator, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from ddl_torch.errors import InputError
from ddl_torch.io.arrays import npy
from ddl_torch.io.arrays.hdf5_integrity import (
    check_chunk_index,
    check_datatype,
    list_data_files,
    open_checked_file,
)
from ddl_torch.io.arrays.lazy_array import Index, LazyArray, wrap_array
from ddl_torch.io.arrays.matlab import read_variables
from ddl_torch.io.files import limits
from ddl_torch.io.files.opening import (
    get_suffix,
    join_truncated,
    list_zip_members,
    report_read_errors,
)

CONTAINER_SUFFIXES = (".npz", ".mat", ".h5", ".hdf5", ".hdf")


def open_arrays(path: Path) -> dict[str, LazyArray]:
    """Open every array in a container. HDF5 and .npz values are read on demand.

    Args:
        path: An .npz, MATLAB or HDF5 file.

    Returns:
        The arrays by name, with `/` after a group or struct. MATLAB arrays keep MATLAB's shape.
    """
    with report_read_errors(path):
        arrays = _open_npz(path) if get_suffix(path) == ".npz" else _open_hdf5_or_matlab(path)
        return {array.name: array for array in arrays}


def find_array(arrays: Mapping[str, LazyArray], key: str) -> LazyArray | None:
    """Return the array that `key` names, or None.

    Args:
        arrays: The result of `open_arrays`.
        key: A name, which may be spelled `/group/name` or `struct.field`.
    """
    return arrays.get(key.strip("/")) or arrays.get(key.replace(".", "/"))


def select_array(path: Path, arrays: Mapping[str, LazyArray], key: str | None) -> LazyArray:
    """Return the array that `key` names, or else the only one with several axes.

    Args:
        path: The container, for error messages.
        arrays: The result of `open_arrays`.
        key: The value of `--key`, if it was given.

    Raises:
        InputError: `key` is unknown, or it is None and there is not exactly one candidate.
    """
    candidates = [array for array in arrays.values() if len(array.squeezed_shape) > 1]
    listing = (
        join_truncated([f"{a.name} {a.shape}" for a in candidates]) or "no array with several axes"
    )
    if key is not None:
        if selected := find_array(arrays, key):
            return selected
        raise InputError(f"{path} has no array named {key}; it holds {listing}.")
    if not candidates:
        raise InputError(f"{path} holds {listing}; save the measurements as one array.")
    if len(candidates) > 1:
        raise InputError(
            f"{path} holds {len(candidates)} arrays ({listing}); choose one with --key."
        )
    return candidates[0]


def _open_npz(path: Path) -> Iterator[LazyArray]:
    def read_member(member: str, index: Index) -> np.ndarray:
        with zipfile.ZipFile(path) as archive, archive.open(member) as file:
            return np.lib.format.read_array(file, allow_pickle=False)[index]

    with zipfile.ZipFile(path) as archive:
        for member in list_zip_members(archive, path):
            if member.filename.endswith(".npy"):
                with archive.open(member) as file:
                    shape, _, dtype = npy.parse_header(file)
                name = member.filename.removesuffix(".npy")
                if not dtype.hasobject and math.prod(shape) * dtype.itemsize > member.file_size:
                    raise EOFError(f"{name} claims shape {shape} but holds less")
                reader = partial(read_member, member.filename)
                yield LazyArray(path, name, shape, dtype, reader, supports_partial_reads=False)


def _open_hdf5_or_matlab(path: Path) -> Iterator[LazyArray]:
    import h5py

    if get_suffix(path) == ".mat" and not h5py.is_hdf5(path):
        yield from _open_matlab(path)
        return
    with h5py.File(path) as file, open_checked_file(path) as checked_file:
        names: list[str] = []
        file.visit_links(names.append)
        limits.PART_COUNT.check(len(names), path)
        for name in names:
            # MATLAB keeps the contents of cells and objects under "#refs#" and "#subsystem#".
            if name.startswith("#"):
                continue
            # A soft or external link may dangle, but an object that fails to open is damaged.
            is_hard_link = isinstance(file.get(name, getlink=True), h5py.HardLink)
            checked_object = checked_file[name] if is_hard_link else file.get(name)
            if (
                isinstance(checked_object, h5py.Dataset)
                and (dataset := file[name]).shape is not None
            ):
                yield _wrap_dataset(path, name, dataset, _read_attributes(checked_object))


def _open_matlab(path: Path) -> Iterator[LazyArray]:
    with path.open("rb") as file:
        is_v4 = 0 in file.read(4)  # Later versions begin with text.
    if is_v4:
        from scipy.io import loadmat  # Its v4 parser is pure Python.

        limits.IN_MEMORY_BYTES.check(path.stat().st_size, path)
        variables = loadmat(path, appendmat=False)
    else:
        variables = {}
        for name, value in read_variables(path):
            variables.setdefault(name, value)  # A struct may repeat a field name.
    for name, value in variables.items():
        if isinstance(value, np.ndarray):
            yield wrap_array(path, name, value)


def _read_attributes(dataset: Any) -> dict[str, str]:
    attributes = {}
    for key in ("axes", "units", "unit", "MATLAB_class"):
        if key in dataset.attrs:
            check_datatype(dataset.attrs.get_id(key).get_type())
            attributes[key] = ":".join(map(_decode_attribute, np.ravel(dataset.attrs[key])))
    return attributes


def _wrap_dataset(path: Path, name: str, dataset: Any, attributes: dict[str, str]) -> LazyArray:
    # MATLAB writes column by column, so HDF5 sees its axes reversed.
    axis_step = -1 if "MATLAB_class" in attributes else 1
    is_complex_compound = dataset.dtype.names in (("real", "imag"), ("re", "im"), ("r", "i"))
    is_char_array = attributes.get("MATLAB_class") == "char"
    dtype = np.result_type(dataset.dtype[0], np.complex64) if is_complex_compound else dataset.dtype
    shape = () if is_char_array else dataset.shape[::axis_step]
    stored_bytes = dataset.id.get_storage_size()
    is_underallocated = (
        not dataset.is_virtual and dataset.nbytes > limits.MAX_EXPANSION_RATIO * stored_bytes
    )
    declared_bytes = dataset.nbytes
    data_files, target_name = list_data_files(dataset), dataset.name
    has_heap_data = dataset.dtype.hasobject and not dataset.is_virtual

    @cache
    def check_storage() -> None:
        import h5py

        # libhdf5 fills the part of a virtual dataset whose file is missing.
        for missing in (file for file in data_files if not file.is_file()):
            raise InputError(
                f"{path}: {name} is stored in {missing}, which is missing; restore it."
            )
        with h5py.File(path) as file:
            check_datatype(file[name].id.get_type())
            check_chunk_index(file[name])

    def read_region(index: Index) -> np.ndarray:
        import h5py

        if is_underallocated:
            raise EOFError(f"{name} claims shape {shape} but holds {stored_bytes} bytes")
        limits.STREAMED_BYTES.check(declared_bytes, path)
        check_storage()
        with (open_checked_file if has_heap_data else h5py.File)(data_files[0]) as file:
            values = _read_selection(file[target_name], index[::axis_step])
        if is_char_array:
            return np.array("".join(map(chr, values.ravel())))
        if is_complex_compound:
            real, imaginary = (values[part] for part in values.dtype.names or ())
            values = real + np.complex64(1j) * imaginary
        return values.T if axis_step < 0 else values

    files = tuple(dict.fromkeys((path, *data_files)))
    dtype = np.dtype(str) if is_char_array else dtype
    return LazyArray(path, name, shape, dtype, read_region, attributes, files if files[1:] else ())


def _read_selection(dataset: Any, index: Index) -> np.ndarray:
    for axis, (axis_slice, chunk_length) in enumerate(
        zip(index, dataset.chunks or (), strict=False)
    ):
        # HDF5 walks through all the chunks that a step skips.
        if (axis_slice.step or 1) > chunk_length and (
            positions := range(dataset.shape[axis])[axis_slice]
        ):
            selections = (
                (*index[:axis], slice(position, position + 1), *index[axis + 1 :])
                for position in positions
            )
            return np.concatenate([dataset[selection] for selection in selections], axis)
    if dataset.dtype.kind in "OS":
        # ISMRMRD's own library stores UTF-8 under a type that declares ASCII.
        dataset = dataset.asstr("utf-8", errors="backslashreplace")
    return np.asarray(dataset[index])


def _decode_attribute(value: Any) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)
