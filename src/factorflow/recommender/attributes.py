"""The items' typed attributes, and the evaluation of a parsed filter on them."""

import bisect
import difflib
import math
import operator
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_array

from factorflow.data.block import build_csr
from factorflow.data.features import FeatureMatrix
from factorflow.data.vocabulary import Vocabulary
from factorflow.errors import InvalidInputError
from factorflow.linalg.segments import counts_to_indptr, expand_ranges
from factorflow.models.matrices import transpose_matrix
from factorflow.recommender.filter_syntax import ORDER_OPERATORS, Condition, Conjunction, Scalar, quote_json
from factorflow.serialization import Serializable, stored_as

ARROW_TYPES = {
    "boolean": pa.bool_(),
    "integer": pa.int64(),
    "number": pa.float64(),
    "time": pa.timestamp("ms"),
    "text": pa.large_string(),
    "list": pa.large_list(pa.large_string()),
}
"""The Arrow type of each column type."""
MAX_EQUALITY_SCANS = 8
"""Up to this many values are matched faster by one comparison each than by `np.isin`."""
_TYPE_DESCRIPTIONS = {
    "boolean": "true or false",
    "integer": "a number",
    "number": "a number",
    "time": "ISO 8601 text or seconds since 1970",
    "text": "text",
    "list": "text",
}
_COMPARISONS = {"$lt": operator.lt, "$lte": operator.le, "$gt": operator.gt, "$gte": operator.ge}
_MIN_SECONDS, _MAX_SECONDS = -62_135_596_800, 253_402_300_799  # the years 1 and 9999


@dataclass(frozen=True, eq=False)
class AttributeColumn(Serializable, kind="attribute-column", since=2):
    """One attribute of every item. Its indexes are built on first use, and outlive other columns' updates."""

    values: pa.Array = stored_as("values")
    """Of a type in ARROW_TYPES."""

    @cached_property
    def type_name(self) -> str:
        return next(name for name, arrow_type in ARROW_TYPES.items() if arrow_type == self.values.type)

    @property
    def is_empty(self) -> bool:
        """Whether every value is null. The type then says nothing about the values to come."""
        return self.values.null_count == len(self.values)

    @cached_property
    def distinct_values(self) -> pa.Array:
        """The values or list elements that are not null, in ascending order."""
        return self._elements.unique().drop_null().sort()

    @cached_property
    def values_by_item(self) -> csr_array:
        """(items, distinct_values) indicators."""
        is_present = self._codes >= 0
        rows = np.flatnonzero(is_present)
        if self.type_name == "list":
            rows = pc.list_parent_indices(self.values).to_numpy()[rows]
        indptr = counts_to_indptr(np.bincount(rows, minlength=len(self.values)))
        matrix = build_csr(indptr, self._codes[is_present], np.ones(len(rows)), len(self.distinct_values))
        matrix.sum_duplicates()
        return matrix

    @cached_property
    def items_by_value(self) -> csr_array:
        return transpose_matrix(self.values_by_item)

    def find_items(self, codes: np.ndarray) -> np.ndarray:
        """Returns the items that have any of the `distinct_values` with the indices `codes`."""
        return _gather_indices(self.items_by_value, codes)

    def find_codes(self, items: np.ndarray) -> np.ndarray:
        """Returns the index in `distinct_values` of each value of each of `items`."""
        return _gather_indices(self.values_by_item, items)

    def match(self, condition: Condition) -> np.ndarray:
        """Returns a new mask of the items that satisfy `condition`. $ne and $nin negate $eq and $in."""
        operands = [
            convert_value(operand, self.type_name, condition.column)
            for operand in condition.operands
            if operand is not None and not self.is_empty
        ]
        if not operands:
            mask = np.zeros(len(self.values), bool)
        elif self.type_name in ("text", "list"):
            mask = self._match_codes(self._find_codes(condition.operator, operands))
        elif condition.operator in ORDER_OPERATORS:
            mask = _COMPARISONS[condition.operator](self._numbers, operands[0]) & self._has_value
        else:
            mask = _match_any(self._numbers, operands) & self._has_value
        if None in condition.operands:
            mask |= ~self._has_value
        return ~mask if condition.operator in ("$ne", "$nin") else mask

    def _find_codes(self, operator_name: str, texts: list[str]) -> np.ndarray:
        """Returns the indices of the `distinct_values` that satisfy a condition."""
        if operator_name not in ORDER_OPERATORS:
            codes = Vocabulary(self.distinct_values).find_indices(texts)
            return np.unique(codes[codes >= 0])
        search = bisect.bisect_left if operator_name in ("$lt", "$gte") else bisect.bisect_right
        bound = search(self.distinct_values, texts[0], key=lambda scalar: scalar.as_py())
        return (
            np.arange(bound)
            if operator_name in ("$lt", "$lte")
            else np.arange(bound, len(self.distinct_values))
        )

    def _match_codes(self, codes: np.ndarray) -> np.ndarray:
        if self.type_name == "text" and len(codes) <= MAX_EQUALITY_SCANS:
            return _match_any(self._codes, codes.tolist())
        mask = np.zeros(len(self.values), bool)
        mask[self.find_items(codes)] = True
        return mask

    @property
    def _elements(self) -> pa.Array:
        return self.values.flatten() if self.type_name == "list" else self.values

    @cached_property
    def _codes(self) -> np.ndarray:
        """Each element's index in `distinct_values`, or −1. A narrow type makes a scan faster."""
        codes = pc.index_in(self._elements, self.distinct_values).fill_null(-1).to_numpy()
        return codes.astype(np.min_scalar_type(-len(self.distinct_values) - 1))

    @cached_property
    def _numbers(self) -> np.ndarray:
        """The values as `convert_value` represents them, with 0 for null."""
        number_type = {"boolean": pa.int8(), "number": pa.float64()}.get(self.type_name, pa.int64())
        return self.values.cast(number_type).fill_null(0).to_numpy()

    @cached_property
    def _has_value(self) -> np.ndarray:
        if self.type_name == "list":
            return np.diff(self.values_by_item.indptr) > 0
        return self.values.is_valid().to_numpy(zero_copy_only=False)


@dataclass(frozen=True, eq=False)
class ItemAttributes(Serializable, kind="item-attributes", since=2):
    """The item table, with a row for each item index of a recommender."""

    columns: dict[str, AttributeColumn] = stored_as("columns")
    is_listed: np.ndarray = stored_as("is_listed")
    """Whether each item has a row in the source. One without matches no filter."""
    title_column: str | None = stored_as("title_column", default=None)
    """The column that the recommender's titles are equal to."""
    numeric_tags: tuple[str, ...] = stored_as("numeric_tags", default=())
    """The tags that training derived from numbers and times, such as price=10..25, for items added later."""

    @classmethod
    def from_features(cls, features: FeatureMatrix) -> ItemAttributes:
        columns = {name: AttributeColumn(values) for name, values in features.attributes.items()}
        titles = [name for name, column in columns.items() if column.values.equals(features.titles)]
        numeric_types = ("integer", "number", "time")
        prefixes = tuple(f"{name}=" for name, column in columns.items() if column.type_name in numeric_types)
        return cls(
            columns,
            np.ones(len(features.titles), bool) if features.is_listed is None else features.is_listed,
            titles[0] if titles and features.titles.null_count < len(features.titles) else None,
            tuple(name for name in features.names if name.startswith(prefixes)),
        )

    def get_column(self, name: str) -> AttributeColumn:
        if name in self.columns:
            return self.columns[name]
        names = difflib.get_close_matches(name[:100], self.columns, n=20, cutoff=0)
        raise InvalidInputError(
            f"The items have no column {quote_json(name)}. "
            f"Their columns: {_join_names(names, len(self.columns))}."
        )

    def match(self, conjunction: Conjunction) -> np.ndarray:
        """Returns a new mask of the items that have a row and satisfy every term of `conjunction`."""
        mask = self.is_listed.copy()
        for term in conjunction:
            if isinstance(term, Condition):
                mask &= self.get_column(term.column).match(term)
            else:
                mask &= _unite_masks(map(self.match, term.alternatives), len(mask))
        return mask

    def take(self, rows: np.ndarray) -> ItemAttributes:
        """Returns the table of the indices `rows`, in which −1 stands for an item without a row."""
        indices = pa.array(rows, mask=rows < 0)
        columns = {
            name: AttributeColumn(column.values.take(indices)) for name, column in self.columns.items()
        }
        return replace(self, columns=columns, is_listed=self.is_listed[rows] & (rows >= 0))

    def get_rows(self, items: np.ndarray, names: Iterable[str] | None = None) -> list[dict[str, Any]]:
        """Returns the values of each of `items` that are not null, in the columns `names` or in all."""
        rows: list[dict[str, Any]] = [{} for _ in items]
        for name in self.columns if names is None else names:
            for row, value in zip(rows, self.get_column(name).values.take(items).to_pylist(), strict=True):
                if value is not None:
                    row[name] = value
        return rows


def convert_value(value: Scalar, type_name: str, column: str) -> Any:
    """Converts a JSON value for a column of the type `type_name`, or for an element of a list column.

    A time becomes milliseconds since 1970. A number may be given as text, since JavaScript rounds large
    integers. For an integer column it stays fractional, so the caller can compare it or widen the column.
    """
    with suppress(ValueError, OverflowError):
        match type_name, value:
            case "boolean", bool() | 0 | 1:
                return bool(value)
            case "integer" | "number", str() | int() | float():
                return _convert_number(value)
            case "time", str():
                time = datetime.fromisoformat(value)
                return _convert_seconds(time.replace(tzinfo=time.tzinfo or UTC).timestamp())
            case "time", int() | float() if not isinstance(value, bool):
                return _convert_seconds(value)
            case "text" | "list", str() | int() if not isinstance(value, bool):
                return str(value).encode().decode()  # rejects a lone surrogate
    raise InvalidInputError(
        f"The column {quote_json(column)} takes {_TYPE_DESCRIPTIONS[type_name]}, not {quote_json(value)}."
    )


def _convert_number(value: str | float) -> float:
    """Returns an int if `value` is a whole number that fits 64 bits."""
    if isinstance(value, str):
        value = int(value) if value.removeprefix("-").isdecimal() else float(value)
    if not math.isfinite(value):
        raise ValueError(value)
    return int(value) if value == int(value) and -(2**63) <= value < 2**63 else float(value)


def _convert_seconds(seconds: float) -> int:
    if not _MIN_SECONDS <= seconds <= _MAX_SECONDS:
        raise ValueError(seconds)
    return round(seconds * 1000)


def _match_any(numbers: np.ndarray, targets: Sequence[float]) -> np.ndarray:
    if numbers.dtype.kind == "i":  # comparing with a float would round large integers
        targets = [target for target in targets if isinstance(target, int)]
    if len(targets) > MAX_EQUALITY_SCANS:
        return np.isin(numbers, targets)
    return _unite_masks((numbers == target for target in targets), len(numbers))


def _unite_masks(masks: Iterable[np.ndarray], length: int) -> np.ndarray:
    union = np.zeros(length, bool)
    for mask in masks:
        union |= mask
    return union


def _join_names(names: list[str], total_count: int) -> str:
    others = f" and {total_count - len(names):,} more" if total_count > len(names) else ""
    return (", ".join(names) or "none") + others


def _gather_indices(matrix: csr_array, rows: np.ndarray) -> np.ndarray:
    """Returns `matrix[rows].indices`, without the cost of building that matrix."""
    indptr = matrix.indptr
    return matrix.indices[expand_ranges(indptr[rows], indptr[rows + 1] - indptr[rows])[1]]
