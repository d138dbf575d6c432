"""Decoding users' text files, and escaping text for shell commands and Markdown."""

import io
import json
import os
import re
import shlex
import sys
from typing import TextIO


def decoded(file: io.BufferedReader | io.BytesIO, errors: str = "surrogateescape") -> TextIO:
    """Return a binary file as text, from UTF-8, UTF-16 or UTF-32, with or without a byte-order mark.

    By default a byte that is not UTF-8 is kept as Python keeps one in a file's name, so a path still finds its file.
    """
    start = file.read(4)
    file.seek(0)
    return io.TextIOWrapper(file, json.detect_encoding(start), errors, newline="")


def decode_text(data: bytes, errors: str = "surrogateescape") -> str:
    return decoded(io.BytesIO(data), errors).read()


def quoted(word: str | os.PathLike[str]) -> str:
    """Quote one argument for a POSIX shell, or on Windows for both cmd.exe and PowerShell."""
    text = os.fspath(word)
    if sys.platform != "win32":
        return shlex.quote(text)
    if re.fullmatch(r"[\w:\\/.+-]+", text):
        return text
    return '"{}"'.format(re.sub(r"\\+$", r"\g<0>\g<0>", text))  # a final backslash would escape the quote


def markdown_cell(text: str) -> str:
    """Escape text for a cell of a Markdown table, so that it shows as it is."""
    one_line = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
    # An underscore within a word has no meaning, and most photos' names have one.
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", one_line)
