"""Whether a failed check is the kernel's fault, which would recur, or the host's, which the user can fix."""

import re
import signal
import subprocess
import traceback

from triton.compiler.errors import CompilationError
from triton.runtime.errors import InterpreterError, OutOfResources, PTXASError

from nerfkit.compute.self_test.checks import Disagreement

# The compiler needs memory, a disk and its assembler too, so these come from the host wherever they are raised.
_HOST_ERRORS = OSError, MemoryError, ImportError, subprocess.SubprocessError
_HOST_WORDS = (
    "Cannot find ptxas",
    "could not be opened",
    "writing file",
    "Memory allocation failure",
    "out of memory",
)
_KERNEL_ERRORS = Disagreement, CompilationError, OutOfResources, InterpreterError
_KERNEL_WORDS = (
    "PassManager::run failed",
    "too many resources requested",
    "illegal memory access",
    "illegal instruction",
    "misaligned address",
    "device-side assert",
    "could not be captured",
)
_BACK_END = "triton.backends.nvidia.compiler"  # the module that lowers Triton's IR to machine code
# Any other signal that ends ptxas comes from outside, as the out-of-memory killer's does.
_CRASHES = signal.SIGSEGV, signal.SIGABRT, signal.SIGILL, signal.SIGFPE


def is_kernel_fault(error: BaseException) -> bool:
    """Tell whether this kernel would fail again on this GPU, with the same packages. An unknown error is the host's."""
    text = str(error)
    if isinstance(error, _HOST_ERRORS) or any(words in text for words in _HOST_WORDS):
        return False
    if isinstance(error, CompilationError) and isinstance(error.__cause__, _HOST_ERRORS):
        return False  # Triton's front end wraps whatever is raised beneath it
    if isinstance(error, PTXASError):
        return _assembler_refused(text)
    if isinstance(error, _KERNEL_ERRORS) or any(words in text for words in _KERNEL_WORDS):
        return True
    # The back end has no exception of its own. Its passes and LLVM raise RuntimeError, IndexError and others.
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_globals.get("__name__") == _BACK_END for frame, _ in frames)


def _assembler_refused(text: str) -> bool:
    """Tell whether ptxas crashed or named an error. On a full disk it fails, and its log is empty."""
    crashed = "raised SIGSEGV" in text or any(f"error code -{int(number)}\n" in text for number in _CRASHES)
    return crashed or re.search(r"\b(error|fatal) +:", text) is not None
