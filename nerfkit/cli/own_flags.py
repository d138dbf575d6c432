"""Keeping a command's messages from advising flags that only other commands take."""

import contextlib
import logging
import re
from collections.abc import Collection, Iterator

from nerfkit.config.options import ConfigError
from nerfkit.errors import InputError, RunError

_FLAG = re.compile(r"(?<![\w/\\-])--[A-Za-z]\w*")
_OTHER_COMMAND = re.compile(r"`(?!--)[^`]*`")  # whose flags are its own
_SENTENCE_START = re.compile(r"(?<=\.)(?=\s)")


def without_other_flags(message: str, flags: Collection[str]) -> str:
    """Drop the sentences that name a flag which is not among `flags`. The first states the fact, and always stays."""
    fact, *advice = _SENTENCE_START.split(message)
    kept = [each for each in advice if set(_FLAG.findall(_OTHER_COMMAND.sub("", each))) <= set(flags)]
    return "".join([fact, *kept])


@contextlib.contextmanager
def advising_only(flags: Collection[str], instead: str) -> Iterator[None]:
    """Apply `without_other_flags` to what the block logs and raises. An error that loses advice gets `instead`."""

    def reword(record: logging.LogRecord) -> bool:
        record.msg = without_other_flags(record.getMessage(), flags)
        record.args = ()
        return True

    handlers = list(logging.getLogger("nerfkit").handlers)
    for handler in handlers:
        handler.addFilter(reword)
    try:
        yield
    except (InputError, ConfigError, RunError) as error:
        if (shorter := without_other_flags(str(error), flags)) != str(error):
            error.args = (f"{shorter.removesuffix('.')}. {instead}",)
        raise
    finally:
        for handler in handlers:
            handler.removeFilter(reword)
