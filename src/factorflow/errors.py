"""Errors whose message is written for the user: it names the value or path, the cause and the fix."""

from typing import ClassVar


class FactorflowError(Exception):
    """An expected failure, which commands and tasks report without a traceback."""

    code: ClassVar[str] = "FactorflowError"
    """Identifies the class in stored error documents, so that a rename cannot change them."""


class InvalidInputError(FactorflowError, ValueError):
    """The data or a setting is invalid, so a retry cannot succeed."""

    code = "BadInput"


class ServiceUnavailableError(FactorflowError):
    """A service did not respond, so a retry may succeed."""

    code = "Unreachable"


def get_error_class(code: str) -> type[FactorflowError]:
    """Returns the class that declares the stored `code`, or `FactorflowError` for an unknown code."""
    classes = (InvalidInputError, ServiceUnavailableError)
    return next((error_class for error_class in classes if error_class.code == code), FactorflowError)
