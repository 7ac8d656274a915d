"""User and item ids: their conversion to text, and the vocabularies that map that text to indices."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from factorflow.errors import InvalidInputError
from factorflow.linalg.hashing import hash_strings
from factorflow.linalg.jit import kernel
from factorflow.serialization import Serializable, stored_as

UNKNOWN = -1
"""The index of an id that is not in a vocabulary."""
ID_TYPE = pa.dictionary(pa.int32(), pa.large_string())
ANONYMOUS_PREFIX = "(anonymous) "
"""Followed by a visit's or a basket's id, it is the user id of anonymous rows."""
_INDEX_MASK = np.uint64(2**32 - 1)
_MAX_SHORT_LIST_LENGTH = 256
_MAX_SCALAR_TAKES = 20
_MAX_SEARCHED_SEGMENTS = 6
"""Up to this many segments are searched in turn. More get one merged index."""
_MIN_DENSE_ENCODING_LENGTH = 50_000
_MAX_EXACT_INTEGER_BY_BIT_WIDTH = {16: 2**11, 32: 2**24, 64: 2**53}


@dataclass(frozen=True)
class Vocabulary(Serializable, kind="ids"):
    """Distinct ids in byte order. An id's index is its row or column in every array."""

    text: pa.LargeStringArray = stored_as("text")

    @classmethod
    def from_values(cls, values: Any) -> Vocabulary:
        return cls(encode_ids(values).dictionary_decode().unique().sort())

    def __len__(self) -> int:
        return len(self.text)

    def __getitem__(self, selection: Any) -> Vocabulary:
        """Returns the ids that `selection`, a boolean mask or ascending indices, selects."""
        return Vocabulary(self.text.take(np.arange(len(self))[selection]))

    @cached_property
    def keys(self) -> np.ndarray:
        """The 64-bit hash of each id."""
        return hash_ids(self.text)

    def get_ids(self, indices: Any) -> list[str]:
        return take_strings(self.text, indices)

    def find_indices(self, values: Any) -> np.ndarray:
        """Returns the int32 index of each id in `values`, or UNKNOWN."""
        if _is_short_text_list(values):  # the server's case: Arrow's call overhead would cost ten searches
            targets = [value.encode() for value in ([values] if isinstance(values, str) else values)]
            offsets = _make_read_only(np.array([0, *accumulate(map(len, targets))]))
            return _search_strings(*self._buffers, offsets, np.frombuffer(b"".join(targets), np.uint8), False)
        if isinstance(values, Vocabulary):
            return _search_strings(*self._buffers, *values._buffers, True)
        encoded = encode_ids(values)
        if encoded.null_count or encoded.dictionary.null_count:
            raise InvalidInputError("An id is missing (None or NaN).")
        return self._find_distinct(Vocabulary(encoded.dictionary)).take(encoded.indices.to_numpy())

    def _find_distinct(self, ids: Vocabulary) -> np.ndarray:
        """`ids` need not be in order. Arrow's `index_in` would hash this vocabulary again on every call."""
        if len(ids) * 16 < len(self) or not len(self):  # too few to amortise sorting the keys
            return _search_strings(*self._buffers, *_get_buffers(ids.text), False)
        entries, id_entries = self._sorted_entries, ids._sorted_entries
        matches = entries.take(np.searchsorted(entries, id_entries & ~_INDEX_MASK), mode="clip")
        indices = np.empty(len(ids), np.int32)
        indices[id_entries & _INDEX_MASK] = np.where(
            matches ^ id_entries <= _INDEX_MASK, matches.astype(np.int32), UNKNOWN
        )
        is_equal = pc.equal(self.text.take(np.maximum(indices, 0)), ids.text).to_numpy(zero_copy_only=False)
        if len(collisions := np.flatnonzero(~is_equal & (indices >= 0))):
            indices[collisions] = _search_strings(
                *self._buffers, *_get_buffers(ids.text.take(collisions)), False
            )
        return indices

    def __reduce__(self) -> tuple[Any, ...]:
        """Leaves out the caches, which are larger than the ids."""
        return type(self), (self.text,)

    @cached_property
    def _buffers(self) -> tuple[np.ndarray, np.ndarray]:
        return _get_buffers(self.text)

    @cached_property
    def _sorted_entries(self) -> np.ndarray:
        """Each id's key with its index in the low bits, which is faster to sort than by `argsort`."""
        return np.sort(self.keys & ~_INDEX_MASK | np.arange(len(self), dtype=np.uint64))


@dataclass(frozen=True)
class SegmentedVocabulary(Serializable, kind="roster"):
    """Concatenated vocabularies: the ids with ratings, those with only features, and the folded-in ids.

    Appending a segment changes no index, except that an id in two segments is found in the later one.
    """

    segments: tuple[Vocabulary, ...] = stored_as("groups")

    def __len__(self) -> int:
        return self._length

    @cached_property
    def _length(self) -> int:
        return sum(map(len, self.segments))  # each item update may add a segment

    @cached_property
    def text(self) -> pa.LargeStringArray:
        arrays = [segment.text for segment in self.segments]
        return arrays[0] if len(arrays) == 1 else pa.concat_arrays(arrays)

    def get_ids(self, indices: Any) -> list[str]:
        return take_strings(self.text, indices)

    def find_indices(self, values: Any) -> np.ndarray:
        """Returns the int32 index of each id in `values`, or UNKNOWN."""
        ids = values if isinstance(values, Vocabulary) or _is_short_text_list(values) else encode_ids(values)
        indices = self.segments[0].find_indices(ids)
        if len(self.segments) <= _MAX_SEARCHED_SEGMENTS:
            for offset, segment in zip(accumulate(map(len, self.segments)), self.segments[1:], strict=False):
                found = segment.find_indices(ids)
                indices = np.where(found < 0, indices, found + offset)
            return indices
        later_ids, later_indices = self._later_segments
        found = later_ids.find_indices(ids)
        return np.where(found < 0, indices, later_indices[found])

    @cached_property
    def _later_segments(self) -> tuple[Vocabulary, np.ndarray]:
        """The ids after the first segment and their indices, so that a lookup's cost is the same for many."""
        text, offset = self.text[len(self.segments[0]) :], len(self.segments[0])
        ids = Vocabulary(text.unique().sort())
        indices = np.full(len(ids) + 1, UNKNOWN, np.int32)  # UNKNOWN indexes the extra last element
        np.maximum.at(indices, ids.find_indices(text), np.arange(offset, offset + len(text), dtype=np.int32))
        return ids, indices

    def with_segment(self, segment: Vocabulary) -> SegmentedVocabulary:
        return SegmentedVocabulary((*self.segments, segment)) if len(segment) else self

    def without_id(self, id_: Any) -> SegmentedVocabulary:
        return SegmentedVocabulary(
            tuple(
                segment[np.arange(len(segment)) != segment.find_indices(id_)[0]] for segment in self.segments
            )
        )


def encode_ids(values: Any) -> pa.DictionaryArray:
    """Converts a scalar, a list or a column to dictionary-encoded text. 7, 7.0 and "7" are the same id."""
    array = _convert_to_arrow(values)
    if not pa.types.is_dictionary(array.type):
        array = _encode_dense_integers(array) or array.dictionary_encode()
    return pa.DictionaryArray.from_arrays(array.indices.cast(pa.int32()), _format_ids(array.dictionary))


def take_strings(strings: pa.Array, indices: Any) -> list[Any]:
    """Returns `strings` at `indices`. For a few indices, Arrow's `take` would cost several times more."""
    if len(indices) <= _MAX_SCALAR_TAKES:
        return [strings[index].as_py() for index in np.asarray(indices).tolist()]
    return strings.take(pa.array(indices, pa.int64())).to_pylist()


def hash_ids(text: pa.LargeStringArray) -> np.ndarray:
    """Returns a 64-bit hash of each id. Stored splits depend on it, so it must never change."""
    return hash_strings(*_get_buffers(text))


def _is_short_text_list(values: Any) -> bool:
    """Returns whether `values` is one string, or a list of up to `_MAX_SHORT_LIST_LENGTH` of them."""
    if isinstance(values, list):
        return len(values) <= _MAX_SHORT_LIST_LENGTH and {*map(type, values)} == {str}
    return isinstance(values, str)


def _convert_to_arrow(values: Any) -> pa.Array:
    if isinstance(values, str | bytes) or not hasattr(values, "__len__"):
        values = list(values) if hasattr(values, "__next__") else [values]
    if not isinstance(values, pa.Array | pa.ChunkedArray):
        try:
            values = pa.array(values, from_pandas=True)
        except pa.ArrowException, OverflowError:  # mixed types, or integers wider than 64 bits
            values = pa.array([_format_id(value) for value in values], pa.large_string())
    return values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values


def _encode_dense_integers(array: pa.Array) -> pa.DictionaryArray | None:
    """Encodes many integers from a narrow range with a lookup table, five times faster than by hashing.

    Returns None for any other `array`.
    """
    if (
        len(array) < _MIN_DENSE_ENCODING_LENGTH
        or array.null_count
        or not pa.types.is_signed_integer(array.type)
    ):
        return None
    numbers = _make_read_only(array.cast(pa.int64()).to_numpy())
    low, high = int(numbers.min()), int(numbers.max())
    if high - low > 2 * len(numbers):
        return None
    return pa.DictionaryArray.from_arrays(*_factorize_dense_integers(numbers, low, high), safe=False)


@kernel
def _factorize_dense_integers(numbers: np.ndarray, low: int, high: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns a code for each of `numbers`, and the distinct numbers in order of first occurrence."""
    code_table, codes = np.full(high - low + 1, -1, np.int32), np.empty(len(numbers), np.int32)
    distinct, count = np.empty(min(len(numbers), len(code_table)), np.int64), 0
    for index, number in enumerate(numbers):
        if code_table[number - low] < 0:
            code_table[number - low], distinct[count] = count, number
            count += 1
        codes[index] = code_table[number - low]
    return codes, distinct[:count]


def _format_id(value: Any) -> str | None:
    if value is None or isinstance(value, float | np.floating):
        return _format_ids(pa.array([value], from_pandas=True))[0].as_py()
    return str(value)


def _format_ids(values: pa.Array) -> pa.Array:
    """Returns `values` as text, in which an integral float has no decimal point."""
    if not pa.types.is_floating(values.type):
        return _cast_to_text(values)
    if (pc.max(pc.abs(values)).as_py() or 0) >= _MAX_EXACT_INTEGER_BY_BIT_WIDTH[values.type.bit_width]:
        raise InvalidInputError("These ids are floats too large to be exact. Load that column as text.")
    integers = values.cast(pa.int64(), safe=False).cast("large_string")
    return pc.if_else(pc.equal(values, pc.floor(values)), integers, _cast_to_text(values))


def _cast_to_text(values: pa.Array) -> pa.Array:
    if isinstance(values.type, pa.BaseExtensionType):  # such as UUIDs
        values = pa.array([None if value is None else str(value) for value in values.to_pylist()])
    try:
        return values.cast(pa.large_string())
    except pa.ArrowException:
        raise InvalidInputError(f"Ids must be text or numbers, not {values.type}.") from None


def _get_buffers(text: pa.LargeStringArray) -> tuple[np.ndarray, np.ndarray]:
    """Returns read-only views of the offsets and the UTF-8 bytes of `text`."""
    _, offset_buffer, data = text.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64, len(text) + 1, text.offset * 8) if len(text) else [0]
    return _make_read_only(np.asarray(offsets)), _make_read_only(np.frombuffer(data or b"", np.uint8))


def _make_read_only(array: np.ndarray) -> np.ndarray:
    array.flags.writeable = False  # Numba compiles again for each combination of writable arguments
    return array


@kernel
def _search_strings(
    offsets: np.ndarray,
    data: np.ndarray,
    target_offsets: np.ndarray,
    target_data: np.ndarray,
    are_sorted: bool,
) -> np.ndarray:
    """Returns the index of each target string among the sorted strings, or UNKNOWN, by binary search.

    If the targets `are_sorted` too, each search gallops from where the previous one ended.
    """
    indices, low = np.full(len(target_offsets) - 1, UNKNOWN, np.int32), 0
    for index in range(len(indices)):
        start, length = target_offsets[index], target_offsets[index + 1] - target_offsets[index]
        low, high, step = low if are_sorted else 0, len(offsets) - 1, 0 if are_sorted else len(offsets)
        while low < high:
            middle = min(low + step, (low + high) // 2)
            pivot_start, pivot_length = offsets[middle], offsets[middle + 1] - offsets[middle]
            comparison = length - pivot_length
            for byte in range(min(length, pivot_length)):
                if target_data[start + byte] != data[pivot_start + byte]:
                    comparison = 1 if target_data[start + byte] > data[pivot_start + byte] else -1
                    break
            if comparison == 0:
                indices[index], low = middle, middle
                break
            low, high = (middle + 1, high) if comparison > 0 else (low, middle)
            step = min(2 * step + 1, high)
    return indices
