"""The MLflow `python_function` model of a recommender: its signature and its operations.

Registered models import `factorflow.tracking.pyfunc.RecommenderModel`, so that path cannot change.
"""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.compute as pc
from mlflow.exceptions import MlflowException
from mlflow.models import ModelSignature
from mlflow.protos.databricks_pb2 import BAD_REQUEST
from mlflow.pyfunc import PythonModel
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema
from mlflow.types.schema import AnyType

from factorflow.data.events import EventEntries, Events
from factorflow.data.splits import parse_times
from factorflow.data.vocabulary import SegmentedVocabulary, encode_ids
from factorflow.errors import InvalidInputError
from factorflow.recommender.query import Queries
from factorflow.recommender.recommender import Recommender
from factorflow.tracking.config import configure_mlflow

ARTIFACT_NAME = "recommender"
FILTER_PARAMS = ("where", "max_per")
"""Each is JSON text, or empty. The signature of a version from an earlier release lacks them."""
MAX_TIMESTAMP_SECONDS = 2**33


def build_signature(recommender: Recommender) -> ModelSignature:
    inputs: list[Any] = [
        ColSpec(_get_id_column_type(recommender.users), "user", required=False),
        ColSpec(_get_id_column_type(recommender.items), "item", required=False),
        # "double" would reject an integer column, and "string" a column of nulls.
        *(ColSpec(AnyType(), name, required=False) for name in ("rating", "timestamp", "event", "count")),
    ]
    filters = [ParamSpec(name, "string", "") for name in FILTER_PARAMS]
    operation, output = ("predict", "rating") if recommender.has_ratings else ("recommend", "score")
    return ModelSignature(
        Schema(inputs),
        Schema([ColSpec("double", output)]),
        ParamSchema([ParamSpec("operation", "string", operation), ParamSpec("n", "long", 10), *filters]),
    )


def _get_id_column_type(ids: SegmentedVocabulary) -> Any:
    """Returns the column type for `ids`.

    MLflow rejects an integer column under "string", and parses 007 in a CSV as 7 under any other type.
    """
    all_integers = pc.all(pc.match_substring_regex(ids.text, r"^(0|-?[1-9][0-9]*)$")).as_py()
    return AnyType() if all_integers else "string"


def build_input_example(recommender: Recommender) -> pd.DataFrame:
    """Returns a one-row model input. It has no real user id, which `forget` would have to delete."""
    return pd.DataFrame({"user": ["a new user"], "item": recommender.items.get_ids([0])})


class RecommenderModel(PythonModel):
    """Applies the operation `params["operation"]`, a key of `OPERATIONS`, to the input rows."""

    def load_context(self, context: Any) -> None:
        configure_mlflow()
        self.recommender = Recommender.load(directory := Path(context.artifacts[ARTIFACT_NAME]))
        is_bundled_code = Path(__file__).resolve().is_relative_to(directory.resolve().parents[1])
        if is_bundled_code:
            _warm_up(self.recommender)

    def predict(self, context: Any, model_input: pd.DataFrame, params: Any = None) -> pd.DataFrame:
        """Returns the operation's result. MLflow fills in `params` from the signature's defaults."""
        try:
            if (operation := OPERATIONS.get(params["operation"])) is None:
                raise InvalidInputError(
                    f"There is no operation {params['operation']}. Choose {', '.join(OPERATIONS)}."
                )
            filters = {name: params[name] for name in FILTER_PARAMS if params.get(name)}
            if filters and params["operation"] not in ("recommend", "similar_items"):
                raise InvalidInputError(f"The operation {params['operation']} does not take {min(filters)}.")
            result = operation(self.recommender, _explode_list_cells(model_input), params["n"], **filters)
        except InvalidInputError as error:
            raise MlflowException(str(error), BAD_REQUEST) from None
        # MLflow would serialise a missing value as NaN, which is not valid JSON.
        null_columns = result.columns[result.isna().any()]
        return result.assign(
            **{name: result[name].astype(object).where(result[name].notna(), None) for name in null_columns}
        )


def _warm_up(recommender: Recommender) -> None:
    """Compiles the kernels of the common requests, so that a server is not ready before they are."""
    rows = pd.DataFrame({"user": recommender.users.get_ids([0]), "item": recommender.items.get_ids([0])})
    if recommender.has_ratings:
        rows["rating"] = recommender.scale.max_rating
        _predict_ratings(recommender, rows, 1)
    for request in (rows, rows[["user"]], rows.drop(columns="user")):
        _recommend_items(recommender, request, 10)
    with suppress(InvalidInputError):  # not every model has item similarities
        _find_similar_items(recommender, rows, 10)


def _explode_list_cells(rows: pd.DataFrame) -> pd.DataFrame:
    """Converts list cells to rows, because MLflow parses {"user": ["a", "b"]} as one row with a list."""
    list_columns = [name for name in rows if len(rows) == 1 and isinstance(rows[name].iloc[0], list)]
    if len({len(rows[name].iloc[0]) for name in list_columns}) > 1:
        raise InvalidInputError(f"The columns {' and '.join(list_columns)} differ in length.")
    return rows.explode(list_columns, ignore_index=True) if list_columns else rows


def _get_column(rows: pd.DataFrame, name: str, operation: str) -> pd.Series:
    if name not in rows:
        raise InvalidInputError(f"The operation {operation} needs the column {name}.")
    return rows[name]


def _predict_ratings(recommender: Recommender, rows: pd.DataFrame, n: int) -> pd.DataFrame:
    """Predicts a rating for each row. A `rating` column is ignored, so test ratings cannot leak."""
    users, items = (_get_column(rows, name, "predict") for name in ("user", "item"))
    return pd.DataFrame({"rating": recommender.predict(users, items)})


def _recommend_items(recommender: Recommender, rows: pd.DataFrame, n: int, **filters: Any) -> pd.DataFrame:
    """Recommends for each `user`, or for one anonymous user. A row with an `item` is a further event."""
    if "item" not in rows:
        return recommender.recommend(_get_column(rows, "user", "recommend"), n, **filters)
    if "user" not in rows:
        queries = _build_queries(recommender, rows, np.zeros(len(rows), np.int32), None)
        [result] = recommender.rank(queries, n, **filters).to_dicts()
        return pd.DataFrame(result).drop(columns="known_user")
    if rows["user"].isna().any():
        raise InvalidInputError("An id is missing (None or NaN).")
    users = encode_ids(rows["user"]).dictionary_decode().dictionary_encode()  # 7 and "7" are one user
    queries = _build_queries(recommender, rows, users.indices.to_numpy(), users.dictionary)
    result_table = recommender.rank(queries, n, parallel=True, **filters).to_table(users.dictionary)
    return result_table.to_pandas(use_threads=False)


def _build_queries(
    recommender: Recommender, rows: pd.DataFrame, query_indices: np.ndarray, users: Any
) -> Queries:
    """Builds a query for each of `users`, or one if that is None. `query_indices` assigns `rows` to them."""
    has_item = rows["item"].notna().to_numpy()
    columns = _parse_event_columns(recommender, rows[has_item])
    chunks = [recommender.encode_events([]).to_entries()]
    for query, indices in rows[has_item].groupby(query_indices[has_item]).indices.items():
        events = recommender.encode_events(**{name: values[indices] for name, values in columns.items()})
        chunks.append(events.to_entries(np.array([query])))
    events = Events.from_entries(EventEntries.concatenate(chunks), 1 if users is None else len(users))
    queries = recommender.build_event_queries(events, users)
    return queries.with_latest_time(int(columns["timestamps"].max())) if "timestamps" in columns else queries


def _parse_event_columns(recommender: Recommender, rows: pd.DataFrame) -> dict[str, np.ndarray]:
    """Returns the arguments of `Recommender.encode_events` for `rows`, which all have an item."""
    columns = {"items": rows["item"].to_numpy()}
    given = {name for name in rows if rows[name].notna().any()}
    if recommender.has_ratings:
        if len(rows):
            columns["ratings"] = _parse_numbers(_get_column(rows, "rating", "recommend, given items,"))
    elif "rating" in rows:
        raise InvalidInputError("This recommender learned from purchases. Leave out the column rating.")
    else:
        if "count" in given:
            columns["counts"] = _parse_numbers(rows["count"].where(rows["count"].notna(), 1))
        if "event" in given:
            types = [None if pd.isna(name) else str(name).strip().lower() for name in rows["event"]]
            columns["types"] = np.array(types, object)
    if "timestamp" in given:
        columns["timestamps"] = _parse_timestamps(rows["timestamp"], recommender.latest_time or 0)
    return columns


def _parse_numbers(values: pd.Series) -> np.ndarray:
    numbers = pd.to_numeric(values, errors="coerce").to_numpy(np.float64, na_value=np.nan)
    if (is_invalid := ~(np.abs(numbers) <= np.finfo(np.float32).max)).any():
        raise InvalidInputError(f"The {values.name} {values[is_invalid].iloc[0]!r} is not a number.")
    return numbers


def _parse_timestamps(values: pd.Series, latest_time: int) -> np.ndarray:
    """Returns seconds since 1970. An event without a timestamp follows `latest_time` and all other events."""
    is_present = values.notna().to_numpy()
    seconds = parse_times(values[is_present].infer_objects(), int(is_present.sum()), "timestamp")
    if seconds.max() > MAX_TIMESTAMP_SECONDS:
        raise InvalidInputError(
            f"The timestamp {seconds.max()} is too large. It must be in seconds since 1970."
        )
    timestamps = np.full(len(values), max(latest_time, seconds.max()))
    timestamps[is_present] = seconds
    return timestamps


def _find_similar_items(recommender: Recommender, rows: pd.DataFrame, n: int, **filters: Any) -> pd.DataFrame:
    return recommender.similar_items(_get_column(rows, "item", "similar_items"), n, **filters)


def _recommend_users(recommender: Recommender, rows: pd.DataFrame, n: int) -> pd.DataFrame:
    return recommender.recommend_users(_get_column(rows, "item", "recommend_users"), n)


OPERATIONS: dict[str, Callable[..., pd.DataFrame]] = {
    "predict": _predict_ratings,
    "recommend": _recommend_items,
    "similar_items": _find_similar_items,
    "recommend_users": _recommend_users,
}
"""Each takes the recommender, the rows, `n` and any filters."""
