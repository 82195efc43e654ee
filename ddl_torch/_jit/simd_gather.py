"""Table look-ups at slowly varying positions, in explicit vector instructions.

A hardware gather costs one load per lane. Where the positions of eight adjacent lanes are close
together, one or two loads and a permutation fetch them all. That requires AVX2 and single
precision; otherwise each lane is loaded separately.

Numba's disk cache does not track this file: delete the `.nbi` files after changing it.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from ddl_torch._jit.simd import LANES, intrinsic

GROUP_SIZE = 8
# A look-up may read this many entries before or after the one that it returns.
GATHER_PADDING = 2 * GROUP_SIZE

INT32, INT64 = ir.IntType(32), ir.IntType(64)


def _create_int_vector(values: Any) -> ir.Constant:
    return ir.VectorType(INT32, len(values))(list(values))


def _broadcast_first_lane(builder: Any, vector: Any) -> Any:
    """Copy the first lane to every lane of a group."""
    return builder.shuffle_vector(vector, vector, _create_int_vector([0] * GROUP_SIZE))


def _call_avx2(builder: Any, name: str, *args: Any) -> Any:
    signature = ir.FunctionType(args[0].type, [arg.type for arg in args])
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.x86.avx2.{name}")
    return builder.call(function, args)


def _fetch_by_scalar_loads(builder: Any, table: Any, indices: Any) -> Any:
    result = ir.VectorType(table.type.pointee, GROUP_SIZE)(ir.Undefined)
    for lane in map(INT32, range(GROUP_SIZE)):
        entry = builder.load(builder.gep(table, [builder.extract_element(indices, lane)]))
        result = builder.insert_element(result, entry, lane)
    return result


def _fetch_by_gather(builder: Any, table: Any, indices: Any) -> Any:
    vector = ir.VectorType(table.type.pointee, GROUP_SIZE)
    lane_mask, entry_bytes = vector([-1.0] * GROUP_SIZE), cgutils.int8_t(4)
    return _call_avx2(
        builder, "gather.d.ps.256", vector(None), table, indices, lane_mask, entry_bytes
    )


def _fetch_by_permutation(
    builder: Any,
    table: Any,
    indices: Any,
    window_count: int,
    is_decreasing: Any,
    jitter_margin: Any,
) -> Any:
    # The windows begin at the first lane's entry, or end there if the positions decrease.
    first_lane_offset = builder.select(
        is_decreasing,
        builder.sub(INT32(window_count * GROUP_SIZE - 1), jitter_margin),
        jitter_margin,
    )
    lane_offsets = _broadcast_first_lane(
        builder, builder.insert_element(_create_int_vector([0]), first_lane_offset, INT32(0))
    )
    window_indices = builder.add(
        builder.sub(indices, _broadcast_first_lane(builder, indices)), lane_offsets
    )
    table = builder.gep(table, [builder.neg(builder.zext(first_lane_offset, INT64))])
    first = builder.gep(table, [builder.zext(builder.extract_element(indices, INT32(0)), INT64)])
    first = builder.bitcast(first, ir.VectorType(table.type.pointee, GROUP_SIZE).as_pointer())
    low, *high = (
        _call_avx2(
            builder,
            "permps",
            builder.load(builder.gep(first, [INT32(window)]), align=1),
            window_indices,
        )
        for window in range(window_count)
    )
    if not high:
        return low
    return builder.select(
        builder.icmp_signed("<", window_indices, _create_int_vector([GROUP_SIZE] * GROUP_SIZE)),
        low,
        *high,
    )


def _concatenate_groups(builder: Any, groups: list[Any]) -> Any:
    while len(groups) > 1:
        order = _create_int_vector(range(2 * groups[0].type.count))
        pairs = zip(groups[::2], groups[1::2], strict=True)
        groups = [builder.shuffle_vector(low, high, order) for low, high in pairs]
    return groups[0]


@intrinsic
def round_down(_: Any, a: Any) -> Any:
    """Return the floor of the non-negative vector `a`, reusing the conversion in `gather_table`."""

    def generate(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return builder.sitofp(builder.fptosi(args[0], ir.VectorType(INT32, LANES)), args[0].type)

    return a(a), generate


@intrinsic
def gather_table(
    _: Any, array: Any, offsets: Any, positions: Any, max_step: Any, allow_jitter: Any
) -> Any:
    """Load `array[offset + floor(positions)]` for each offset, without a bounds check.

    Args:
        array: A contiguous table, with `GATHER_PADDING` readable entries around those requested.
        offsets: A tuple of flat offsets into `array`.
        positions: A vector of non-negative positions.
        max_step: The signed bound on the change in position from one lane to the next.
        allow_jitter: Whether rounding may move a position slightly against the sign of `max_step`.

    Returns:
        A tuple with one vector for each offset.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = context.make_array(array)(context, builder, args[0]).data
        starts = (builder.extract_value(args[1], item) for item in range(len(offsets)))
        tables = [builder.gep(data, [start]) for start in starts]
        indices = builder.fptosi(args[2], ir.VectorType(INT32, LANES))
        groups = [
            builder.shuffle_vector(
                indices, indices, _create_int_vector(range(first, first + GROUP_SIZE))
            )
            for first in range(0, LANES, GROUP_SIZE)
        ]
        float_type = args[3].type
        is_decreasing = builder.fcmp_ordered("<", args[3], float_type(0))
        step_magnitude = builder.call(
            builder.module.declare_intrinsic("llvm.fabs", [float_type]), [args[3]]
        )
        jitter_margin = builder.zext(args[4], INT32)
        exit_block = builder.append_basic_block()
        branch_results = []

        def emit_branch(fetch: Any, *options: Any) -> None:
            vectors = [
                _concatenate_groups(
                    builder, [fetch(builder, table, group, *options) for group in groups]
                )
                for table in tables
            ]
            branch_results.append((vectors, builder.block))
            builder.branch(exit_block)

        if array.dtype == types.float32 and "+avx2" in context.codegen().magic_tuple()[2]:
            for window_count in (1, 2):
                # The limits leave a margin of 0.1 entries for rounding errors in the positions.
                limits = (
                    float_type((window_count * GROUP_SIZE - margin) / (GROUP_SIZE - 1))
                    for margin in (2.1, 1.1)
                )
                limit = builder.select(args[4], *limits)
                with builder.if_then(builder.fcmp_ordered("<", step_magnitude, limit)):
                    emit_branch(_fetch_by_permutation, window_count, is_decreasing, jitter_margin)
            emit_branch(_fetch_by_gather)
        else:
            emit_branch(_fetch_by_scalar_loads)
        builder.position_at_end(exit_block)
        results = [builder.phi(args[2].type) for _ in tables]
        for vectors, block in branch_results:
            for result, vector in zip(results, vectors, strict=True):
                result.add_incoming(vector, block)
        return context.make_tuple(builder, signature.return_type, results)

    result = types.UniTuple(positions, len(offsets))
    return result(array, offsets, positions, max_step, types.boolean), generate
