"""Compilation and caching of numba kernels.

Kernels fill arrays that their callers allocate, and copy with explicit loops, because each NumPy function
or slice assignment inside a kernel lengthens its first compilation. A kernel never raises.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any, cast

import numba
import numpy as np
from numba.core import event
from numba.extending import typeof_impl

_OPTIONS = {
    "nogil": True,  # threads run kernels side by side
    "error_model": "numpy",  # division by zero gives infinity or NaN, and needs no check
    "fastmath": {"reassoc", "contract"},  # sums may be reordered to vectorise; infinity and NaN keep their meaning
    "no_cfunc_wrapper": True,  # no C code calls a kernel, so that wrapper need not be compiled
}


class _Kernel:
    """A numba dispatcher for which a corrupt or unwritable cache costs only a compilation."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    @cached_property
    def uncached_dispatcher(self) -> Any:
        return numba.njit(**_OPTIONS)(self._function)

    @cached_property
    def dispatcher(self) -> Any:
        try:
            return numba.njit(cache=True, **_OPTIONS)(self._function)
        except RuntimeError:  # No cache directory is writable.
            return self.uncached_dispatcher

    def __call__(self, *arguments: Any) -> Any:
        try:
            return self.dispatcher(*arguments)
        except Exception:  # Unpickling a corrupt cache can raise any type.
            try:
                # Another thread may be running the present dispatcher's code, which `recompile` would free.
                dispatcher = numba.njit(cache=True, **_OPTIONS)(self._function)
                dispatcher.recompile()  # This empties the cache.
                result = dispatcher(*arguments)
            except OSError:
                dispatcher = self.uncached_dispatcher
                result = dispatcher(*arguments)
            self.dispatcher = dispatcher
            return result


@typeof_impl.register(_Kernel)
def _get_kernel_type(callee: _Kernel, context: Any) -> Any:
    """One kernel can call another. The callee is compiled into the caller, and needs no cache of its own."""
    return numba.typeof(callee.uncached_dispatcher)


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` on first use, and cache it on disk."""
    if numba.config.DISABLE_JIT:
        return np.errstate(all="ignore")(function)
    return cast(Function, _Kernel(function))


def inline[Function: Callable[..., Any]](function: Function) -> Function:
    """A function that only kernels call. Keep it in the kernel's file, as the cache depends only on that file."""
    return cast(Function, numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function))


class _CompilationListener(event.Listener):
    """Calls `callback` once, when numba starts to compile one of this package's kernels."""

    callback: Callable[[], None] | None = None

    def on_start(self, started: event.Event) -> None:
        if self.callback and started.data["dispatcher"].py_func.__module__.startswith("pplci"):
            callback, self.callback = self.callback, None
            callback()

    def on_end(self, ended: event.Event) -> None:
        """Required by `Listener`."""


_LISTENER = _CompilationListener()
event.register("numba:compile", _LISTENER)


def set_compilation_callback(callback: Callable[[], None] | None) -> None:
    """Call `callback` once, at the first kernel that is not in the cache."""
    _LISTENER.callback = callback
