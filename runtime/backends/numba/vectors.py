"""Sixteen floats as one value in Numba's kernels, which LLVM keeps in as many registers as the processor needs.

Its loop vectoriser would not hold a matrix product's sums in registers. Arrays are flat float32, and are not checked.
"""

import operator
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from runtime.support.compiled import intrinsic

LANES = 16
_FLOATS, _INDEX = ir.VectorType(ir.FloatType(), LANES), ir.IntType(32)
# For the functions that kernels call.
inner: Any = numba.njit(error_model="numpy", forceinline=True)


class _VectorType(types.Type):
    pass


_vector = _VectorType("slabseg_vector")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _FLOATS)


def _pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    return builder.gep(array.data, [arguments[1]])


def _repeated(builder: Any, value: Any) -> Any:
    first = builder.insert_element(_FLOATS(ir.Undefined), value, _INDEX(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INDEX, LANES)(None))


@intrinsic
def load(_: Any, array: Any, at: Any) -> Any:
    def write(context: Any, builder: Any, *call: Any) -> Any:
        return builder.load(builder.bitcast(_pointer(context, builder, *call), _FLOATS.as_pointer()), align=4)

    return _vector(array, types.intp), write


@intrinsic
def store(_: Any, array: Any, at: Any, value: Any) -> Any:
    def write(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = builder.bitcast(_pointer(context, builder, signature, arguments), _FLOATS.as_pointer())
        builder.store(arguments[2], pointer, align=4)
        return context.get_dummy_value()

    return types.none(array, types.intp, _vector), write


@intrinsic
def prefetch(_: Any, array: Any, at: Any) -> Any:
    """Start to fetch this cache line. It may lie beyond the array."""

    def write(context: Any, builder: Any, *call: Any) -> Any:
        pointer = builder.bitcast(_pointer(context, builder, *call), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [pointer.type, _INDEX, _INDEX, _INDEX])
        fetch = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(fetch, [pointer, _INDEX(0), _INDEX(2), _INDEX(1)])  # To read data, through the second level.
        return context.get_dummy_value()

    return types.none(array, types.intp), write


@intrinsic
def spread(_: Any, array: Any, at: Any) -> Any:
    """One of the array's values in every lane."""

    def write(context: Any, builder: Any, *call: Any) -> Any:
        return _repeated(builder, builder.load(_pointer(context, builder, *call)))

    return _vector(array, types.intp), write


@intrinsic
def constant(_: Any, value: Any) -> Any:
    return _vector(types.float32), lambda _context, builder, _signature, arguments: _repeated(builder, arguments[0])


@intrinsic
def leaky(_: Any, value: Any, slope: Any) -> Any:
    """Negative lanes are multiplied by the `slope`. NaN stays."""

    def write(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        is_negative = builder.fcmp_ordered("<", arguments[0], _FLOATS(None))
        return builder.select(is_negative, builder.fmul(*arguments), arguments[0])

    return _vector(_vector, _vector), write


def _define(symbol: Any, instruction: str) -> None:
    @type_callable(symbol)
    def typed(_: Any) -> Any:
        return lambda left, right: _vector if left == right == _vector else None

    @lower_builtin(symbol, _VectorType, _VectorType)
    def write(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return getattr(builder, instruction)(*arguments, flags=["contract"])  # A product and a sum may be fused.


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
