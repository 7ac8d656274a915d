"""The base of every settings class, and the translation of Pydantic's errors into messages for users."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from factorflow.errors import InvalidInputError

# By field name. Pydantic's own message quotes the regular expression.
PATTERN_DESCRIPTIONS = {
    "name": "it must be 1 to 64 lowercase letters, digits, - or _, and start with a letter or digit",
    "separator": "it must be 1 to 8 characters, with no double quote or line break",
}


class Settings(BaseModel):
    """An immutable, validated group of settings, which rejects unknown names."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False, defer_build=True
    )

    @classmethod
    def from_values(cls, **values: Any) -> Self:
        """Validates `values`, where None selects the default. Raises `InvalidInputError` for a bad value."""
        with translate_validation_errors():
            return cls(**{name: value for name, value in values.items() if value is not None})


@contextmanager
def translate_validation_errors() -> Iterator[None]:
    """Converts a `ValidationError` into an `InvalidInputError` with one sentence for each invalid value."""
    try:
        yield
    except ValidationError as error:
        raise InvalidInputError(" ".join(_format_error_detail(detail) for detail in error.errors())) from None


def _format_error_detail(detail: Any) -> str:
    cause = detail["msg"].removeprefix("Value error, ").rstrip(".")
    if not detail["loc"]:
        return f"{cause}."
    name = detail["loc"][0]
    if detail["type"] == "extra_forbidden":
        return f"There is no setting named {name}."
    if detail["type"] == "string_pattern_mismatch":
        cause = PATTERN_DESCRIPTIONS.get(name, cause)
    if detail["type"] == "value_error":
        return f"{name}: {cause}."
    return f"{name} cannot be {detail['input']!r}: {cause.replace('Input', 'it')}."
