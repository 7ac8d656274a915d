"""The decorator of every Numba-compiled function."""

from collections.abc import Callable
from functools import partial
from typing import Any

from numba import njit

_compile = partial(njit, nogil=True, error_model="numpy", fastmath={"contract", "reassoc", "nsz"})


def kernel(function: Callable[..., Any]) -> Any:
    """Compiles `function` on its first call, to machine code that releases the GIL.

    The code is cached beside the source file, or in the user's cache directory for a read-only install.
    """
    try:
        return _compile(cache=True)(function)
    except RuntimeError:  # neither is writable, as in a read-only container without NUMBA_CACHE_DIR
        return _compile()(function)
