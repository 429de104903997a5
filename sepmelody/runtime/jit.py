"""JIT compilation with numba."""

from collections.abc import Callable
from typing import Any, cast

from numba import njit


def jit_compile[Function: Callable[..., Any]](function: Function) -> Function:
    try:
        return cast(Function, njit(cache=True, nogil=True, fastmath=True)(function))
    except RuntimeError:  # neither the package directory nor the user's cache is writable
        return cast(Function, njit(nogil=True, fastmath=True)(function))
