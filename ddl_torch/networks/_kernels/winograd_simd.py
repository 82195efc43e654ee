"""SIMD intrinsics for Winograd's convolution. A vector holds `WIDTH` channels of one pixel.

The first parameter of each intrinsic is Numba's typing context, which callers do not pass.
"""

from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils

from ddl_torch._jit.simd import Vector, emit_broadcast, emit_vector_pointer, intrinsic

WIDTH = 16
# Accumulators that fit in registers: AVX-512 holds 32 vectors of this width, other processors 8.
ACCUMULATOR_COUNT = 16 if binding.get_host_cpu_features().get("avx512f") else 4

_VECTOR_TYPE = Vector(types.float32, WIDTH)
_ACCUMULATORS_TYPE = types.UniTuple(_VECTOR_TYPE, ACCUMULATOR_COUNT)
_LAYOUT_TYPE = types.UniTuple(types.intp, 3)
_FMA_FLAGS = ("contract",)
_B_T = [
    [4, 0, -5, 0, 1, 0],
    [0, -4, -4, 1, 1, 0],
    [0, 4, -4, -1, 1, 0],
    [0, -2, -1, 2, 1, 0],
    [0, 2, -1, -2, 1, 0],
    [0, 4, 0, -5, 0, 1],
]
_A_T = [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]]


def _emit_linear_combination(builder: Any, factors: Any, vectors: Any) -> Any:
    # A factor of one comes first, so that each other costs one fused instruction.
    terms = sorted(zip(factors, vectors, strict=True), key=lambda term: term[0] != 1)
    total, *rest = (builder.fmul(v, v.type([f] * WIDTH), flags=_FMA_FLAGS) for f, v in terms if f)
    for term in rest:
        total = builder.fadd(total, term, flags=_FMA_FLAGS)
    return total


def _make_tile_transform(matrix: Any) -> Any:
    """Build an intrinsic that computes M · max(X, lower_bound) · Mᵀ for one tile X.

    A layout is a tile's flat offset, row stride and column stride.
    """

    def transform(
        _: Any, source: Any, source_layout: Any, target: Any, target_layout: Any, lower_bound: Any
    ) -> Any:
        def generate(context: Any, builder: Any, _: Any, args: Any) -> None:
            def emit_address(
                array_type: Any, array: Any, layout: Any, row: int, column: int
            ) -> Any:
                offset, *strides = cgutils.unpack_tuple(builder, layout)
                for stride, count in zip(strides, (row, column), strict=True):
                    offset = builder.add(offset, builder.mul(stride, stride.type(count)))
                return emit_vector_pointer(context, builder, array_type, array, offset, WIDTH)

            def emit_load(row: int, column: int) -> Any:
                value = builder.load(emit_address(source, args[0], args[1], row, column), align=1)
                if lower_bound == types.none:
                    return value
                lowest = emit_broadcast(builder, args[4], WIDTH)
                return builder.select(builder.fcmp_ordered(">", lowest, value), lowest, value)

            side = range(len(matrix[0]))
            rows = ([emit_load(row, column) for column in side] for row in side)
            transformed_rows = [
                [_emit_linear_combination(builder, factors, row) for factors in matrix]
                for row in rows
            ]
            for column, vectors in enumerate(zip(*transformed_rows, strict=True)):
                for row, factors in enumerate(matrix):
                    pointer = emit_address(target, args[2], args[3], row, column)
                    builder.store(
                        _emit_linear_combination(builder, factors, vectors), pointer, align=1
                    )

        return types.void(source, _LAYOUT_TYPE, target, _LAYOUT_TYPE, lower_bound), generate

    return intrinsic(transform)


transform_input_tile, transform_to_output_tile = (
    _make_tile_transform(_B_T),
    _make_tile_transform(_A_T),
)
transform_output_adjoint = _make_tile_transform(list(zip(*_A_T, strict=True)))


@intrinsic
def load_channels(_: Any, array: Any, offset: Any) -> Any:
    """Load a vector from a contiguous array, without a bounds check.

    Args:
        array: Source array of float32.
        offset: Flat index of the first element.

    Returns:
        A vector of `WIDTH` elements.
    """

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.load(
            emit_vector_pointer(context, builder, array, args[0], args[1], WIDTH), align=1
        )

    return _VECTOR_TYPE(array, types.intp), generate


@intrinsic
def create_zero_vector(_: Any) -> Any:
    """Create a vector of `WIDTH` zeros."""
    return _VECTOR_TYPE(), lambda *_: ir.VectorType(ir.FloatType(), WIDTH)(None)


@intrinsic
def create_accumulators(_: Any) -> Any:
    """Create a tuple of `ACCUMULATOR_COUNT` zero vectors."""
    return _ACCUMULATORS_TYPE(), lambda context, *_: context.get_value_type(_ACCUMULATORS_TYPE)(
        None
    )


@intrinsic
def add_products(
    _: Any,
    sums: Any,
    scalars: Any,
    offset: Any,
    stride: Any,
    vectors: Any,
    base_offset: Any,
    group_offsets: Any,
) -> Any:
    """Add the outer product of scalars and vectors to the accumulators.

    Args:
        sums: Accumulators, indexed as [i, j] with one j per entry of `group_offsets`.
        scalars: Array that holds scalar i at `offset` + i · `stride`.
        offset: Flat index of the first scalar.
        stride: Distance between scalars, in elements.
        vectors: Array that holds vector j at `base_offset` + `group_offsets[j]`.
        base_offset: Flat index to which `group_offsets` are added.
        group_offsets: Tuple with one offset per vector.

    Returns:
        New accumulators, sums[i, j] + scalar i · vector j.
    """

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        factors = [
            builder.load(pointer, align=1)
            for pointer in _emit_addresses(context, builder, vectors, *args[4:])
        ]
        data = builder.gep(context.make_array(scalars)(context, builder, args[1]).data, [args[2]])
        totals = cgutils.unpack_tuple(builder, args[0])
        for row in range(ACCUMULATOR_COUNT // len(group_offsets)):
            scalar = builder.load(builder.gep(data, [builder.mul(args[3], args[3].type(row))]))
            for index, factor in enumerate(factors, row * len(group_offsets)):
                product = builder.fmul(
                    emit_broadcast(builder, scalar, WIDTH), factor, flags=_FMA_FLAGS
                )
                totals[index] = builder.fadd(totals[index], product, flags=_FMA_FLAGS)
        return context.make_tuple(builder, _ACCUMULATORS_TYPE, totals)

    index_type = types.intp
    return _ACCUMULATORS_TYPE(
        _ACCUMULATORS_TYPE, scalars, index_type, index_type, vectors, index_type, group_offsets
    ), generate


def _emit_addresses(
    context: Any, builder: Any, array_type: Any, array: Any, base_offset: Any, group_offsets: Any
) -> list[Any]:
    offsets = (
        builder.add(base_offset, group_offset)
        for group_offset in cgutils.unpack_tuple(builder, group_offsets)
    )
    return [
        emit_vector_pointer(context, builder, array_type, array, offset, WIDTH)
        for offset in offsets
    ]


def _make_accumulator_writer(*, accumulate: bool) -> Any:
    """Build an intrinsic that stores the accumulators in an array, or adds them to it.

    sums[i, j] goes to the offset base_offset + group_offsets[j] + i · WIDTH.
    """

    def write(_: Any, array: Any, base_offset: Any, group_offsets: Any, sums: Any) -> Any:
        def generate(context: Any, builder: Any, _: Any, args: Any) -> None:
            pointers = _emit_addresses(context, builder, array, *args[:3])
            for index, total in enumerate(cgutils.unpack_tuple(builder, args[3])):
                row, column = divmod(index, len(group_offsets))
                pointer = builder.gep(pointers[column], [cgutils.intp_t(row)])
                total = builder.fadd(total, builder.load(pointer, align=1)) if accumulate else total
                builder.store(total, pointer, align=1)

        return types.void(array, types.intp, group_offsets, _ACCUMULATORS_TYPE), generate

    return intrinsic(write)


store_sums, add_sums = (
    _make_accumulator_writer(accumulate=False),
    _make_accumulator_writer(accumulate=True),
)


@intrinsic
def prefetch(_: Any, array: Any, offset: Any) -> Any:
    """Prefetch a cache line into the L2 cache.

    Args:
        array: Contiguous array.
        offset: Flat index, which may be out of bounds.
    """

    def generate(context: Any, builder: Any, _: Any, args: Any) -> None:
        pointer = builder.bitcast(
            emit_vector_pointer(context, builder, array, *args), cgutils.voidptr_t
        )
        signature = ir.FunctionType(ir.VoidType(), [pointer.type, *[cgutils.int32_t] * 3])
        function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
        builder.call(function, [pointer, *map(cgutils.int32_t, (0, 2, 1))])

    return types.void(array, types.intp), generate
