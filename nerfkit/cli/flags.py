"""The training flags: one for every config key."""

import argparse
from collections.abc import Iterable, Mapping
from typing import Any

from nerfkit.models.registry import ALIASES, OPTIONS

_METAVARS = {bool: "on|off", int: "N", float: "X", str: "TEXT"}


def add_flags(
    parser: argparse.ArgumentParser,
    keys: Iterable[str],
    shown: Mapping[str, Any] | None = None,
    title: str | None = None,
) -> Any:
    """Add a flag for each of `keys`, under `title` or else its group's, and return the last of those sections.

    `shown` are the command's own defaults, for the help.
    """
    sections: dict[str | None, Any] = {}
    for key in keys:
        known = OPTIONS[key]
        if (heading := title or known.group.__doc__) not in sections:
            sections[heading] = parser.add_argument_group(heading)
        names = [key, *(alias for alias, target in ALIASES.items() if target == key)]
        choices = f" ({known.rule.words})" if known.rule and known.rule.words.startswith("one of") else ""
        usual = (shown or {}).get(key, None if known.kind is bool else known.default)
        sections[heading].add_argument(
            *(f"--{name}" for name in names),
            metavar=_METAVARS[known.kind],
            help=known.meaning + choices + ("" if usual in (None, "") else f" [{usual}]"),
            **({"nargs": "?", "const": "True"} if known.kind is bool else {}),
        )
    return sections[heading]


def flag_values(parsed: argparse.Namespace) -> dict[str, Any]:
    """Return the values of the flags that were given. None, from `--key None`, unsets the config's value."""
    texts = {key: getattr(parsed, key, None) for key in OPTIONS}
    return {key: OPTIONS[key].parse(text, f"--{key}") for key, text in texts.items() if text is not None}
