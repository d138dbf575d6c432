"""Running `nerfkit.data.sfm`, showing its progress, and saying why it failed."""

import contextlib
import errno
import json
import logging
import os
import re
import signal
import sys
from collections.abc import Iterable
from pathlib import Path
from subprocess import DEVNULL, PIPE, STDOUT, Popen

from nerfkit.errors import RunError
from nerfkit.files import writing
from nerfkit.host.progress import progress_bar

log = logging.getLogger(__name__)

_COMMAND = sys.executable, "-P", "-m", "nerfkit.data.sfm", "."  # COLMAP takes only paths in UTF-8
_PROGRESS = re.compile(r'\["[^"]*", \d+, \d+\]$')
# What states the cause of a crash: an uncaught C++ exception, with GNU's library and with LLVM's; a fatal line
# of COLMAP's log; and the first line of the exception that ends a Python traceback.
_CAUSES = (
    r"^\s*what\(\):\s*(.+)",
    r"terminating (?:due to|with) uncaught exception of type (.+)",
    r"^F\d{4,8} [^\]]*\] (.+)",
    r"^Traceback .*\n(?:\s.*\n)+(.+)",
)
_STACK_TRACE = re.compile(r"\s*(@|\*\*\*|PC:)")
_PROBE_BYTES = 1 << 20


def run_colmap(source: Path, work: Path) -> None:
    """Do the job in the folder `work`, which was made from `source`. Raises WriteError if its disk is full."""
    # Messages come through the pipe, because a file for them could be on the disk that is full.
    with Popen(_COMMAND, stdin=DEVNULL, stdout=PIPE, stderr=STDOUT, cwd=work, errors="replace") as process:
        assert process.stdout
        try:
            messages = _show_progress(process.stdout)
        except BaseException:
            process.kill()
            raise
    if process.returncode:
        cause = _cause(messages, process.returncode)
        _require_disk_space(work, cause)
        raise RunError(
            f"{source}: COLMAP failed ({cause}). Its work is kept in {work}, and the same command resumes it"
        )


def _show_progress(lines: Iterable[str]) -> str:
    """Show a bar for each stage that the lines report, and return all the other lines."""
    current = None
    messages = []
    with contextlib.ExitStack() as stack:
        for line in lines:
            if not _PROGRESS.match(line):
                messages.append(line)
                continue
            stage, done, total = json.loads(line)
            if stage != current:
                stack.close()
                log.info("%s.", stage)
                current = stage
                bar = stack.enter_context(progress_bar(None, stage, total))
            bar.update(done - bar.n)
    return "".join(messages)


def _cause(messages: str, status: int) -> str:
    for pattern in _CAUSES:
        if found := re.search(pattern, messages, re.MULTILINE):
            return found[1].strip()
    if status > 0:
        ending = f"it ended with status {status}"
    elif -status == signal.SIGKILL:
        ending = "it was killed, as happens when memory runs out"
    else:
        ending = f"it was ended by signal {-status}, {signal.strsignal(-status)}"
    lines = [line.strip() for line in messages.splitlines() if line.strip() and not _STACK_TRACE.match(line)]
    return f"{ending}, after saying: {lines[-1]}" if lines else ending


def _require_disk_space(work: Path, cause: str) -> None:
    """Raise WriteError if COLMAP ran out of disk space, which it reports in many ways, most of them obscure."""
    with writing(work):
        if "disk is full" in cause or os.strerror(errno.ENOSPC) in cause:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        # Writing beyond the end of the largest file meets a full disk, a quota or a limit on a file's size.
        largest = max(path.stat().st_size for path in work.rglob("*"))
        probe = work / "probe"
        try:
            with probe.open("wb") as file:
                file.seek(largest)
                file.write(bytes(_PROBE_BYTES))
        finally:
            probe.unlink(missing_ok=True)
