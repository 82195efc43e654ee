"""Explicit SIMD vectors for Numba kernels.

LLVM vectorises simple loops by itself, but does not keep a tile of sums in registers or vectorise
an argmax. It splits these vectors to fit the processor's registers.

The first parameter of an intrinsic is Numba's typing context, which callers omit. Vector arguments
have `LANES` lanes and one dtype.
"""

from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import models, register_model

from ddl_torch._jit.compilation import kernel

LANES = 32

# Decorates kernels that allocate nothing. It disables reference counting, which is slow on views.
inner_kernel = kernel(error_model="numpy", _nrt=False)
# Also forces inlining, for kernels so short that passing their arrays would dominate their cost.
inlined_kernel = kernel(error_model="numpy", _nrt=False, forceinline=True)

# Numba's own annotation keeps the first parameter, the typing context, which callers leave out.
intrinsic: Any = extending.intrinsic


class Vector(types.Type):
    """The Numba type of a floating-point SIMD vector.

    Args:
        dtype: The type of each lane.
        lanes: The number of lanes.
    """

    def __init__(self, dtype: types.Float, lanes: int = LANES) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"Vector({dtype} x {lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


def emit_vector_pointer(
    context: Any, builder: Any, array_type: Any, array: Any, offset: Any, lanes: int = LANES
) -> Any:
    """Emit a pointer to the vector at a flat offset into a contiguous array.

    Args:
        context: Numba's target context.
        builder: The LLVM IR builder.
        array_type: The Numba type of the array.
        array: The LLVM value of the array.
        offset: The LLVM value of the offset, in elements.
        lanes: The number of lanes.
    """
    data = context.make_array(array_type)(context, builder, array).data
    pointer_type = context.get_value_type(Vector(array_type.dtype, lanes)).as_pointer()
    return builder.bitcast(builder.gep(data, [offset]), pointer_type)


def _call_llvm_intrinsic(
    builder: Any, name: str, result_type: Any, args: Any, fastmath: Any = ()
) -> Any:
    suffix = f"v{args[0].type.count}{args[0].type.element.intrinsic_name}"
    signature = ir.FunctionType(result_type, [arg.type for arg in args])
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}.{suffix}")
    return builder.call(function, args, fastmath=fastmath)


@intrinsic
def load(_: Any, array: Any, offset: Any) -> Any:
    """Load a vector, without a bounds check.

    Args:
        array: A contiguous array.
        offset: The flat index of the first lane.
    """

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.load(emit_vector_pointer(context, builder, array, *args), align=1)

    return Vector(array.dtype)(array, types.intp), generate


@intrinsic
def store(_: Any, array: Any, offset: Any, vector: Any) -> Any:
    """Store a vector, without a bounds check.

    Args:
        array: A contiguous array.
        offset: The flat index of the first lane.
        vector: The values to store, with any number of lanes.
    """

    def generate(context: Any, builder: Any, _: Any, args: Any) -> None:
        builder.store(
            args[2],
            emit_vector_pointer(context, builder, array, args[0], args[1], vector.lanes),
            align=1,
        )

    return types.void(array, types.intp, Vector(array.dtype, vector.lanes)), generate


def emit_broadcast(builder: Any, value: Any, lanes: int) -> Any:
    """Emit a vector that has one scalar in every lane.

    Args:
        builder: The LLVM IR builder.
        value: The LLVM value of the scalar.
        lanes: The number of lanes.
    """
    empty = ir.VectorType(value.type, lanes)(ir.Undefined)
    first = builder.insert_element(empty, value, cgutils.int32_t(0))
    return builder.shuffle_vector(first, empty, ir.VectorType(cgutils.int32_t, lanes)(None))


@intrinsic
def splat(_: Any, value: Any) -> Any:
    """Return a vector with the floating-point scalar `value` in every lane."""

    def generate(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return emit_broadcast(builder, args[0], LANES)

    return Vector(value)(value), generate


@intrinsic
def convert_to_double(_: Any, a: Any) -> Any:
    """Convert the single-precision vector `a` to double precision."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.fpext(args[0], context.get_value_type(signature.return_type))

    return Vector(types.float64)(a), generate


@intrinsic
def multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    """Return `a` · `b` + `c` in each lane."""

    def generate(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return _call_llvm_intrinsic(builder, "fmuladd", args[0].type, args)

    return a(a, a, a), generate


@intrinsic
def subtract_product(_: Any, a: Any, b: Any, c: Any) -> Any:
    """Return `a` - `b` · `c` in each lane."""

    def generate(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return _call_llvm_intrinsic(
            builder, "fmuladd", args[0].type, [builder.fneg(args[1]), args[2], args[0]]
        )

    return a(a, a, a), generate


def _create_binary_intrinsic(instruction: str) -> Any:
    def operation(_: Any, a: Any, b: Any) -> Any:
        def generate(_: Any, builder: Any, __: Any, args: Any) -> Any:
            return getattr(builder, instruction)(*args, flags=("contract",))

        return a(a, a), generate

    return intrinsic(operation)


add, subtract, multiply, divide = map(_create_binary_intrinsic, ("fadd", "fsub", "fmul", "fdiv"))


@intrinsic
def absolute(_: Any, a: Any) -> Any:
    """Return |`a`| in each lane."""

    def generate(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return _call_llvm_intrinsic(builder, "fabs", args[0].type, args)

    return a(a), generate


@intrinsic
def maximum(_: Any, a: Any, b: Any) -> Any:
    """Return the larger of `a` and `b` in each lane, or `b` where `a` is NaN."""

    def generate(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", *args), *args)

    return a(a, a), generate


@intrinsic
def minimum(_: Any, a: Any, b: Any) -> Any:
    """Return the smaller of `a` and `b` in each lane, or `b` where `a` is NaN."""

    def generate(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", *args), *args)

    return a(a, a), generate


@intrinsic
def reduce_max(_: Any, a: Any) -> Any:
    """Return the maximum over the lanes of `a`, which must not contain NaN."""

    def generate(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return _call_llvm_intrinsic(
            builder, "vector.reduce.fmax", args[0].type.element, args, ("nnan", "nsz")
        )

    return a.dtype(a), generate


@intrinsic
def reduce_sum(_: Any, a: Any) -> Any:
    """Return the sum over the lanes of `a`."""

    def generate(_: Any, builder: Any, __: Any, args: Any) -> Any:
        vector, width = args[0], LANES
        while width := width // 2:
            lanes = ir.VectorType(cgutils.int32_t, width)
            halves = (lanes(list(range(first, first + width))) for first in (0, width))
            vector = builder.fadd(*(builder.shuffle_vector(vector, vector, x) for x in halves))
        return builder.extract_element(vector, cgutils.int32_t(0))

    return a.dtype(a), generate


@intrinsic
def select_greater(_: Any, a: Any, b: Any, if_true: Any, if_false: Any) -> Any:
    """Return `if_true` in the lanes where `a` > `b`, and `if_false` in the others."""

    def generate(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", *args[:2]), *args[2:])

    return a(a, a, a, a), generate


@intrinsic
def find_first_equal(_: Any, a: Any, b: Any) -> Any:
    """Return the index of the first lane in which `a` equals `b`, or `LANES` if there is none."""

    def generate(_: Any, builder: Any, __: Any, args: Any) -> Any:
        bits = builder.bitcast(builder.fcmp_ordered("==", *args), ir.IntType(LANES))
        return builder.zext(builder.cttz(bits, cgutils.false_bit), cgutils.intp_t)

    return types.intp(a, a), generate


def _shuffle_pairs(builder: Any, vector: Any, even: int, odd: int) -> Any:
    """Fill the even and the odd lane of each pair from the given lanes of that pair."""
    order = [pair + offset for pair in range(0, LANES, 2) for offset in (even, odd)]
    return builder.shuffle_vector(vector, vector, ir.VectorType(cgutils.int32_t, LANES)(order))


@intrinsic
def multiply_by_i(_: Any, a: Any) -> Any:
    """Return i · `a`, where each pair of lanes is one complex number."""

    def generate(_: Any, builder: Any, __: Any, args: Any) -> Any:
        signs = args[0].type([-1.0, 1.0] * (LANES // 2))
        return builder.fmul(_shuffle_pairs(builder, args[0], 1, 0), signs, flags=("contract",))

    return a(a), generate


@intrinsic
def split_complex(_: Any, a: Any) -> Any:
    """Return the real and the imaginary parts of `a`, each duplicated within its pair of lanes."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        components = [_shuffle_pairs(builder, args[0], part, part) for part in (0, 1)]
        return context.make_tuple(builder, signature.return_type, components)

    return types.UniTuple(a, 2)(a), generate
