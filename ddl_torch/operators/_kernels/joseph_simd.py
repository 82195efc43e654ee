"""The traversal of a band of rows by one ray, in explicit vector instructions.

A band is (BAND_HEIGHT, width, lanes): several images interleaved, so that a sample's left and right
pixels in all of them are one contiguous load. LLVM does not find this form by itself. The vectors
are portable; LLVM splits them to fit the processor.

Numba's disk cache tracks only `joseph_cpu.py`: delete its `.nbi` files after changing this file.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from llvmlite import ir
from numba import types

from ddl_torch._jit.simd import intrinsic
from ddl_torch.operators._kernels.joseph_rays import FRACTION_BITS, ONE_PIXEL

BAND_HEIGHT = 16
# With few lanes, several rows share a vector until it has this many elements.
_MIN_VECTOR_WIDTH = 8

INT32, INT64 = ir.IntType(32), ir.IntType(64)
_FMA_FLAGS = ("contract",)


def _create_constant_vector(element: ir.Type, values: Sequence[float]) -> ir.Constant:
    return ir.Constant(ir.VectorType(element, len(values)), list(values))


class _TraversalEmitter:
    """Emits the code that both directions share, from the arguments of either intrinsic."""

    def __init__(self, context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        band, values, ray, self.position, self.step, _ = arguments
        band_type, values_type, *_, lanes_type = signature.args
        self.builder = builder
        self.float_type = context.get_value_type(band_type.dtype)
        self.lanes = len(lanes_type)
        self.rows_per_vector = max(1, _MIN_VECTOR_WIDTH // (2 * self.lanes))
        self.width = 2 * self.lanes * self.rows_per_vector
        self.band = context.make_array(band_type)(context, builder, band).data
        values = context.make_array(values_type)(context, builder, values).data
        self.ray_values = self.get_pointer(values, ray, self.lanes)

    def get_pointer(self, array: ir.Value, pixel_index: ir.Value, count: int) -> ir.Value:
        first = self.builder.gep(array, [self.builder.mul(pixel_index, INT64(self.lanes))])
        return self.builder.bitcast(first, ir.VectorType(self.float_type, count).as_pointer())

    def load(self, address: ir.Value) -> ir.Value:
        return self.builder.load(address, align=4)

    def accumulate(self, address: ir.Value, vector: ir.Value) -> None:
        total = self.builder.fadd(self.load(address), vector, flags=_FMA_FLAGS)
        self.builder.store(total, address, align=4)

    def select_elements(self, vector: ir.Value, elements: Sequence[int]) -> ir.Value:
        return self.builder.shuffle_vector(vector, vector, _create_constant_vector(INT32, elements))

    def concatenate(self, vectors: Sequence[ir.Value]) -> ir.Value:
        if len(vectors) == 1:
            return vectors[0]
        half = len(vectors) // 2
        low, high = self.concatenate(vectors[:half]), self.concatenate(vectors[half:])
        return self.builder.shuffle_vector(
            low, high, _create_constant_vector(INT32, range(2 * low.type.count))
        )

    def split(self, vector: ir.Value, part_count: int) -> list[ir.Value]:
        size = vector.type.count // part_count
        return [
            self.select_elements(vector, range(part * size, (part + 1) * size))
            for part in range(part_count)
        ]

    def broadcast_low_bits(self, scalar: ir.Value) -> ir.Value:
        low = self.builder.trunc(scalar, INT32)
        single = self.builder.insert_element(_create_constant_vector(INT32, [0]), low, INT32(0))
        return self.select_elements(single, [0] * self.width)

    def get_weight_coefficients(self) -> tuple[ir.Value, ir.Value]:
        """Return (a, b) such that a + b · fraction is each element's interpolation weight."""
        is_right = [element // self.lanes % 2 for element in range(self.width)]
        return (
            _create_constant_vector(self.float_type, [1.0 - right for right in is_right]),
            _create_constant_vector(
                self.float_type, [(2 * right - 1) / ONE_PIXEL for right in is_right]
            ),
        )

    def iterate_samples(
        self, a: ir.Value, b: ir.Value
    ) -> Iterator[tuple[list[ir.Value], ir.Value]]:
        """Yield, for each vector, the address of its pixels in each row and a + b · fraction."""
        builder, position = self.builder, self.position
        # The fractions advance in separate 32-bit vectors, where overflow drops the integer part.
        step = self.broadcast_low_bits(self.step)
        row = _create_constant_vector(
            INT32, [element // (2 * self.lanes) for element in range(self.width)]
        )
        phase = builder.add(self.broadcast_low_bits(position), builder.mul(step, row))
        advance = builder.mul(
            step, _create_constant_vector(INT32, [self.rows_per_vector] * self.width)
        )
        for _ in range(BAND_HEIGHT // self.rows_per_vector):
            addresses = []
            for _ in range(self.rows_per_vector):
                pixel_index = builder.lshr(position, INT64(FRACTION_BITS))
                addresses.append(self.get_pointer(self.band, pixel_index, 2 * self.lanes))
                position = builder.add(position, self.step)
            bits = builder.and_(phase, _create_constant_vector(INT32, [ONE_PIXEL - 1] * self.width))
            scaled = builder.fmul(b, builder.sitofp(bits, a.type), flags=_FMA_FLAGS)
            yield addresses, builder.fadd(a, scaled, flags=_FMA_FLAGS)
            phase = builder.add(phase, advance)


@intrinsic
def gather_ray(
    _: Any, band: Any, values: Any, ray: Any, position: Any, step: Any, lanes: Any
) -> Any:
    """Add a ray's interpolated sample from each row of a band to `values[ray]`.

    Args:
        band: Interleaved images, (BAND_HEIGHT, width, lanes).
        values: The accumulators, (rays, lanes).
        ray: The ray's index in `values`.
        position: The ray's fixed-point pixel index in the flattened band. It is not bounds-checked.
        step: The increment of `position` per row.
        lanes: Any tuple with one element per lane, which makes the lane count a constant.
    """

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        emitter = _TraversalEmitter(context, builder, signature, arguments)
        total = _create_constant_vector(emitter.float_type, [0.0] * emitter.width)
        for addresses, weights in emitter.iterate_samples(*emitter.get_weight_coefficients()):
            pixels = emitter.concatenate([emitter.load(address) for address in addresses])
            term = builder.fmul(pixels, weights, flags=_FMA_FLAGS)
            total = builder.fadd(total, term, flags=_FMA_FLAGS)
        while total.type.count > emitter.lanes:
            total = builder.fadd(*emitter.split(total, 2))
        emitter.accumulate(emitter.ray_values, total)

    return types.void(band, values, types.int64, types.int64, types.int64, lanes), emit


@intrinsic
def scatter_ray(
    _: Any, band: Any, values: Any, ray: Any, position: Any, step: Any, lanes: Any
) -> Any:
    """Add `values[ray]` to the band along a ray, which is the adjoint of `gather_ray`.

    Args:
        band: The accumulator, (BAND_HEIGHT, width, lanes).
        values: The values of the rays, (rays, lanes).
        ray: The ray's index in `values`.
        position: The ray's fixed-point pixel index in the flattened band. It is not bounds-checked.
        step: The increment of `position` per row.
        lanes: Any tuple with one element per lane, which makes the lane count a constant.
    """

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        emitter = _TraversalEmitter(context, builder, signature, arguments)
        lane = [element % emitter.lanes for element in range(emitter.width)]
        value = emitter.select_elements(emitter.load(emitter.ray_values), lane)
        for addresses, contributions in emitter.iterate_samples(
            *(builder.fmul(value, c) for c in emitter.get_weight_coefficients())
        ):
            for address, contribution in zip(
                addresses, emitter.split(contributions, len(addresses)), strict=True
            ):
                emitter.accumulate(address, contribution)

    return types.void(band, values, types.int64, types.int64, types.int64, lanes), emit
