"""Numba compilation, cached on disk."""

import contextlib
import functools
import gc
import logging
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

import numba
import numpy as np
from numba import types
from numba.core import compiler, event
from numba.core.codegen import JITCodeLibrary
from numba.core.registry import cpu_target
from numba.extending import lower_builtin, type_callable

from nerfkit.compute.kernel_cache import kernel_cache
from nerfkit.compute.sources import package_digest
from nerfkit.files import cache_dir
from nerfkit.host.threads import thread_count

log = logging.getLogger(__name__)

Array: TypeAlias = np.ndarray
Function = Callable[..., Any]

# Reordering lets sums vectorise. The other fast-math flags stay off, so a NaN stays visible.
_OPTIONS = {"nogil": True, "fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy"}


def stage(function: Function) -> Any:
    """Compile `function` on first use, to run without the GIL. Python and other kernels can both call the result.

    It may allocate nothing, since it has none of the reference counting that threads would contend for.

    Numba notices edits only to the function's own file, and not to what it calls, so the cache
    folder is named after all the source beside it, and all that this imports.
    """
    options = {"no_cfunc_wrapper": True, "_nrt": False, **_OPTIONS}
    dispatcher = numba.njit(**options)(function)
    dispatcher._cache = kernel_cache(function, _folder(function))

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        return dispatcher(*arguments)

    _link_into_callers(call, function, options)
    return call


class _Unoptimised(JITCodeLibrary):
    """LLVM IR that is only ever linked into its callers, and is optimised there.

    Numba would optimise each function and make its machine code, and do both again in every caller up the chain.
    """

    def _optimize_functions(self, module: Any) -> None:
        pass

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


def _link_into_callers(name: Function, function: Function, options: dict[str, Any]) -> None:
    """Make a kernel's call of `name` a call of `function`."""

    @functools.cache
    def compiled(*kinds: Any) -> Any:
        flags = compiler.Flags()
        target = cpu_target.target_context
        cpu_target.options.parse_as_flags(flags, options)
        flags.no_compile = flags.no_cpython_wrapper = True
        library = _Unoptimised(target.codegen(), function.__name__)
        typing = cpu_target.typing_context
        return compiler.compile_extra(typing, target, function, kinds, None, flags, {}, library)

    @functools.wraps(function)
    def return_type(*kinds: Any) -> Any:
        return compiled(*kinds).signature.return_type

    def emit_call(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        result = compiled(*signature.args)
        context.add_linking_libs([result.library])
        return context.call_internal(builder, result.fndesc, result.signature, values)

    type_callable(name)(lambda context: return_type)
    lower_builtin(name, types.VarArg(types.Any))(emit_call)


@contextlib.contextmanager
def compiling_meanwhile(warm_up: Callable[[], None]) -> Iterator[None]:
    """If no kernel of its package is cached yet, call `warm_up` in another process during the block.

    Numba compiles on one core. Whatever that process fails to cache is compiled here on first use, as usual.
    """
    if thread_count() == 1 or any(_folder(warm_up).glob("*/*.nbi")):
        yield
        return
    code = f"from {warm_up.__module__} import {warm_up.__name__} as warm_up; warm_up()"
    environment = os.environ | {"NERFKIT_CACHE": str(cache_dir())}
    command = [sys.executable, "-P", "-c", code]
    with subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL) as other:
        try:
            yield
        except BaseException:
            other.kill()
            raise


def _folder(function: Function) -> Path:
    return cache_dir() / f"numba-{package_digest(function.__module__.rpartition('.')[0])}"


class _Listener(event.Listener):
    """Explains, once, the pause when one of nerfkit's kernels is not in the cache.

    It also disables the garbage collector meanwhile, which would take a fifth of the time.
    """

    has_logged = gc_was_on = False

    def on_start(self, started: Any) -> None:
        if _is_ours(started):
            self.gc_was_on = gc.isenabled()
            gc.disable()
            if not self.has_logged:
                self.has_logged = True
                log.info("Compiling for this CPU. Later starts reuse the result.")

    def on_end(self, ended: Any) -> None:
        if _is_ours(ended) and self.gc_was_on:
            gc.enable()


def _is_ours(compiling: Any) -> bool:
    return compiling.data["dispatcher"].py_func.__module__.startswith("nerfkit.")


event.register("numba:compile", _Listener())
