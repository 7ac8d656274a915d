"""Writes CSV that is safe from formula injection when a spreadsheet opens it."""

import csv
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd

FORMULA_PREFIXES = ("=", "+", "-", "@", "＝", "＋", "－", "＠")


def export_csv(frame: pd.DataFrame) -> bytes:
    """Returns `frame` as UTF-8 CSV with the BOM that Excel needs. Formula-like text gets an apostrophe."""
    escaped = frame.astype(object).map(_escape_formula).rename(columns=_escape_formula)
    # `map` would turn integers into floats in a column with nulls, so numeric columns are copied.
    for index, dtype in enumerate(frame.dtypes):
        if dtype.kind in "biufmM":
            escaped.isetitem(index, frame.iloc[:, index])
    # Quoted, because a spreadsheet set to semicolons would otherwise start a new cell at "a;=1+1".
    return escaped.to_csv(index=False, lineterminator="\r\n", quoting=csv.QUOTE_NONNUMERIC).encode(
        "utf-8-sig"
    )


def _escape_formula(value: Any) -> Any:
    is_formula = isinstance(value, str) and (
        value.lstrip().startswith(FORMULA_PREFIXES) or value[:1] in ("\t", "\r")
    )
    return f"'{value}" if is_formula else value
