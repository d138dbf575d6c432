"""The training flags: one for every config key."""

import argparse
from collections.abc import Iterable, Mapping
from typing import Any

from nerfkit.config.settings import ALIASES, GROUPS, OPTIONS

_METAVARS = {bool: "on|off", int: "N", float: "X", str: "TEXT"}


def add_flags(
    parser: argparse.ArgumentParser, keys: Iterable[str] = OPTIONS, shown: Mapping[str, Any] | None = None
) -> None:
    """Add a flag for each of `keys`. `shown` are the command's own defaults, for the help."""
    sections: dict[str, Any] = {}
    for key in keys:
        known = OPTIONS[key]
        if known.group not in sections:
            sections[known.group] = parser.add_argument_group(GROUPS[known.group].__doc__)
        names = [key, *(alias for alias, target in ALIASES.items() if target == key)]
        choices = f" ({known.rule.words})" if known.rule and known.rule.words.startswith("one of") else ""
        usual = (shown or {}).get(key, known.default)
        default = "" if usual in (None, "") or known.kind is bool else f" [{usual}]"
        sections[known.group].add_argument(
            *(f"--{name}" for name in names),
            metavar=_METAVARS[known.kind],
            help=known.meaning + choices + default,
            **({"nargs": "?", "const": "True"} if known.kind is bool else {}),
        )


def flag_values(parsed: argparse.Namespace) -> dict[str, Any]:
    """Return the values of the flags that were given. None, from `--key None`, unsets the config's value."""
    texts = {key: getattr(parsed, key, None) for key in OPTIONS}
    return {key: OPTIONS[key].parse(text, f"--{key}") for key, text in texts.items() if text is not None}
