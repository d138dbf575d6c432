"""Digests of source code, by which a cache or a fused kernel notices that the code has been edited."""

import ast
import functools
import hashlib
import importlib.util
import inspect
import re
import textwrap
from collections.abc import Callable
from pathlib import Path

_ROOT = Path(__file__).parents[2]
_IMPORT = re.compile(rb"^ *from ((?:nerfkit|\.)[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)


@functools.cache
def package_digest(package: str) -> str:
    """Return a digest of a package's files, and of every module of nerfkit that they import, however indirectly."""
    pending = list(_ROOT.joinpath(*package.split(".")).glob("*.py"))
    sources: dict[Path, bytes] = {}
    while pending:
        if (path := pending.pop()) in sources or not path.is_file():
            continue
        sources[path] = path.read_bytes()
        for module, names in _IMPORT.findall(sources[path]):
            own = ".".join(path.parent.relative_to(_ROOT).parts)
            place = _ROOT.joinpath(*importlib.util.resolve_name(module.decode(), own).split("."))
            pending.append(place.with_suffix(".py"))
            if place.is_dir():
                pending += [place / f"{name}.py" for name in re.findall(r"\w+", names.decode())]
    return hashlib.sha256(b"".join(sources[path] for path in sorted(sources))).hexdigest()[:16]


def code_digest(*functions: Callable[..., object]) -> str | None:
    """Return a digest of some functions' code, without docstrings, comments or layout, or None if one has no source."""
    texts = []
    for function in functions:
        try:
            # By its code object, since `inspect` would look through a wrapper to the function that it wraps.
            definition = ast.parse(textwrap.dedent(inspect.getsource(function.__code__))).body[0]
        except (AttributeError, OSError, SyntaxError):
            return None
        for node in ast.walk(definition):
            if isinstance(node, ast.FunctionDef) and ast.get_docstring(node):
                del node.body[0]
        texts.append(ast.unparse(definition))
    return hashlib.sha256("\n".join(texts).encode()).hexdigest()[:16]
