"""A Numba SIMD type of sixteen float32 lanes that stays in vector registers.

Numba's auto-vectoriser keeps accumulators in memory, which makes small matrix products several times slower.
LLVM lowers these operations to the processor's instruction set: AVX-512, AVX2 or NEON. An `offset` counts the
elements of a C-contiguous float32 array of any shape, and is not bounds-checked.

This is the only module that uses Numba's code generation internals (the target context, the llvmlite builder
and data models), because the public API has no vector type, shuffle or bit scan.
tests/linalg/test_simd.py checks each intrinsic.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, overload, register_model

from factorflow.linalg.jit import kernel

LANES = 16
TILE_COLUMNS = 4
MAX_CACHED_ELEMENTS = 1 << 20
"""A larger matrix does not stay in the CPU cache, so its rows are worth prefetching."""
_LLVM_VECTOR = ir.VectorType(ir.FloatType(), LANES)


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__(name="Lanes")


_vector_type = _VectorType()


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _LLVM_VECTOR)


def _is_contiguous_float32(array: Any) -> bool:
    return isinstance(array, types.Array) and array.dtype == types.float32 and array.layout == "C"


def _emit_address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    return builder.gep(data, [args[1]])


def _emit_broadcast(builder: Any, value: Any) -> Any:
    first = builder.insert_element(ir.Constant(_LLVM_VECTOR, ir.Undefined), value, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.Constant(ir.VectorType(ir.IntType(32), LANES), None))


@intrinsic
def load_vector(_: Any, array: Any, offset: Any) -> Any:
    """Returns the LANES consecutive elements of `array` that start at `offset`."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = builder.bitcast(_emit_address(context, builder, signature, args), _LLVM_VECTOR.as_pointer())
        return builder.load(address, align=4)

    return (_vector_type(array, types.intp), generate_code) if _is_contiguous_float32(array) else None


@intrinsic
def load_broadcast(_: Any, array: Any, offset: Any) -> Any:
    """Returns a vector with the element of `array` at `offset` in every lane."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _emit_broadcast(builder, builder.load(_emit_address(context, builder, signature, args)))

    return (_vector_type(array, types.intp), generate_code) if _is_contiguous_float32(array) else None


@intrinsic
def store_vector(_: Any, array: Any, offset: Any, value: Any) -> Any:
    """Writes the vector `value` to the LANES consecutive elements of `array` that start at `offset`."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = builder.bitcast(_emit_address(context, builder, signature, args), _LLVM_VECTOR.as_pointer())
        builder.store(args[2], address, align=4)

    return (
        (types.void(array, types.intp, _vector_type), generate_code)
        if _is_contiguous_float32(array)
        else None
    )


def _emit_shuffle(builder: Any, left: Any, right: Any, indices: Iterable[int]) -> Any:
    mask = list(indices)
    return builder.shuffle_vector(left, right, ir.Constant(ir.VectorType(ir.IntType(32), len(mask)), mask))


def _emit_transpose(builder: Any, vectors: list[Any]) -> list[Any]:
    """Transposes the 4 × 4 matrix that the four `vectors` form in each group of four lanes."""
    for _ in range(2):
        vectors = [
            _emit_shuffle(
                builder,
                vectors[first],
                vectors[first + 2],
                (group + half + lane for group in range(0, LANES, 4) for lane in (0, LANES, 1, LANES + 1)),
            )
            for first in range(2)
            for half in (0, 2)
        ]
    return vectors


def _emit_tile_addresses(
    context: Any, builder: Any, signature: Any, args: Any
) -> tuple[list[Any], list[Any]]:
    """Returns the tile's address in each row, and the addresses of its vectors."""
    rows, offsets, vectors = (
        context.make_array(signature.args[index])(context, builder, args[index]).data for index in (0, 1, 3)
    )
    rows, vectors, index_type = builder.gep(rows, [args[2]]), builder.gep(vectors, [args[4]]), args[2].type
    row_pointer_type = ir.VectorType(ir.FloatType(), TILE_COLUMNS).as_pointer()
    starts = [builder.load(builder.gep(offsets, [index_type(lane)])) for lane in range(LANES)]
    vectors = builder.bitcast(vectors, _LLVM_VECTOR.as_pointer())
    return (
        [builder.bitcast(builder.gep(rows, [start]), row_pointer_type) for start in starts],
        [builder.gep(vectors, [index_type(column)]) for column in range(TILE_COLUMNS)],
    )


def _get_tile_signature(rows: Any, vectors: Any) -> Any:
    return types.void(rows, types.intp[::1], types.intp, vectors, types.intp)


@intrinsic
def gather_tile(_: Any, rows: Any, row_offsets: Any, column: Any, vectors: Any, offset: Any) -> Any:
    """Transposes TILE_COLUMNS columns of LANES rows into as many consecutive vectors, at `offset`.

    Lane i of the first vector is the element of `rows` at `row_offsets[i] + column`.
    """

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        row_addresses, vector_addresses = _emit_tile_addresses(context, builder, signature, args)
        parts = [builder.load(address, align=4) for address in row_addresses]
        halves = [_emit_shuffle(builder, parts[lane], parts[lane + 4], range(8)) for lane in range(12)]
        joined = [_emit_shuffle(builder, halves[lane], halves[lane + 8], range(LANES)) for lane in range(4)]
        for vector, address in zip(_emit_transpose(builder, joined), vector_addresses, strict=True):
            builder.store(vector, address, align=4)

    is_supported = _is_contiguous_float32(rows) and _is_contiguous_float32(vectors)
    return (_get_tile_signature(rows, vectors), generate_code) if is_supported else None


@intrinsic
def scatter_tile(_: Any, rows: Any, row_offsets: Any, column: Any, vectors: Any, offset: Any) -> Any:
    """The inverse of `gather_tile`: copies from `vectors` to `rows`."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        row_addresses, vector_addresses = _emit_tile_addresses(context, builder, signature, args)
        joined = _emit_transpose(builder, [builder.load(address, align=4) for address in vector_addresses])
        for lane, address in enumerate(row_addresses):
            vector, first = joined[lane % 4], lane // 4 * 4
            builder.store(_emit_shuffle(builder, vector, vector, range(first, first + 4)), address, align=4)

    is_supported = _is_contiguous_float32(rows) and _is_contiguous_float32(vectors)
    return (_get_tile_signature(rows, vectors), generate_code) if is_supported else None


@intrinsic
def prefetch_line(_: Any, array: Any, offset: Any) -> Any:
    """Starts loading the cache line of the element of `array` at `offset`, whatever its dtype."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer_type, integer = ir.IntType(8).as_pointer(), ir.IntType(32)
        function_type = ir.FunctionType(ir.VoidType(), [pointer_type, integer, integer, integer])
        prefetch = builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=function_type)
        address = builder.bitcast(_emit_address(context, builder, signature, args), pointer_type)
        builder.call(
            prefetch, [address, integer(0), integer(3), integer(1)]
        )  # a read of data, for every level

    return types.void(array, types.intp), generate_code


@intrinsic
def broadcast(_: Any, number: Any) -> Any:
    """Returns a vector with `number` in every lane."""
    return _vector_type(types.float32), lambda context, builder, signature, args: _emit_broadcast(
        builder, args[0]
    )


@intrinsic
def compute_maximum(_: Any, left: Any, right: Any) -> Any:
    """Returns max(left, right) in each lane."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", *args), *args)

    return _vector_type(_vector_type, _vector_type), generate_code


@intrinsic
def compute_rsqrt(_: Any, value: Any) -> Any:
    """Returns 1 / sqrt(value) in each lane."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        function_type = ir.FunctionType(_LLVM_VECTOR, [_LLVM_VECTOR])
        sqrt = builder.module.declare_intrinsic(f"llvm.sqrt.v{LANES}f32", fnty=function_type)
        return builder.fdiv(ir.Constant(_LLVM_VECTOR, [1.0] * LANES), builder.call(sqrt, args))

    return _vector_type(_vector_type), generate_code


@intrinsic
def count_trailing_zeros(_: Any, word: Any) -> Any:
    """Returns the index of the lowest set bit of the uint64 `word`, or 64 if `word` is 0."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], ir.IntType(1)(0))

    return types.uint64(types.uint64), generate_code


def _overload_operators(instruction: str, *operators: Callable[..., Any]) -> None:
    """Overloads the Python `operators` for two vectors with the LLVM `instruction`."""

    @intrinsic
    def apply_instruction(_: Any, left: Any, right: Any) -> Any:
        def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return getattr(builder, instruction)(*args, flags=["contract"])

        return _vector_type(_vector_type, _vector_type), generate_code

    for python_operator in operators:
        overload(python_operator)(
            lambda a, b: (lambda a, b: apply_instruction(a, b)) if a == b == _vector_type else None
        )


_overload_operators("fadd", operator.add, operator.iadd)
_overload_operators("fsub", operator.sub, operator.isub)
_overload_operators("fmul", operator.mul, operator.imul)
_overload_operators("fdiv", operator.truediv)


@kernel
def gather_columns(rows: np.ndarray, row_offsets: np.ndarray, count: int, vectors: np.ndarray) -> None:
    """Transposes `count` elements at each of the LANES `row_offsets` into the first `count` of `vectors`."""
    for column in range(0, count - TILE_COLUMNS + 1, TILE_COLUMNS):
        gather_tile(rows, row_offsets, column, vectors, column * LANES)
    for column in range(count - count % TILE_COLUMNS, count):
        for lane in range(LANES):
            vectors[column, lane] = rows.flat[np.uint64(row_offsets[lane] + column)]


@kernel
def scatter_columns(rows: np.ndarray, row_offsets: np.ndarray, count: int, vectors: np.ndarray) -> None:
    """Transposes the first `count` of `vectors` into as many elements at each of the LANES `row_offsets`."""
    for column in range(0, count - TILE_COLUMNS + 1, TILE_COLUMNS):
        scatter_tile(rows, row_offsets, column, vectors, column * LANES)
    for column in range(count - count % TILE_COLUMNS, count):
        for lane in range(LANES):
            rows.flat[np.uint64(row_offsets[lane] + column)] = vectors[column, lane]


def pad_columns(matrix: np.ndarray, spare: int = 0) -> np.ndarray:
    """Returns a float32 copy of `matrix` whose rows are whole, aligned vectors.

    At least `spare` zero columns are appended.
    """
    row_count, column_count = matrix.shape
    result = allocate_aligned(row_count, column_count + spare)
    result[:, :column_count] = matrix
    return result


def is_aligned(matrix: np.ndarray) -> bool:
    """Returns whether `matrix` has the layout of a result of `allocate_aligned`."""
    is_contiguous = matrix.dtype == np.float32 and matrix.flags.c_contiguous and matrix.flags.writeable
    return is_contiguous and matrix.shape[1] % LANES == 0 and matrix.ctypes.data % (4 * LANES) == 0


def allocate_aligned(row_count: int, column_count: int) -> np.ndarray:
    """Returns a float32 matrix of zeros, with `column_count` rounded up to whole, aligned vectors."""
    column_count = -(-column_count // LANES) * LANES
    # A vector that straddles two cache lines costs two loads.
    memory = np.zeros(row_count * column_count + LANES, np.float32)
    start = -(memory.ctypes.data // 4) % LANES
    return memory[start : start + row_count * column_count].reshape(row_count, column_count)
