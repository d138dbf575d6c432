"""How one setting is declared, and read from text."""

import dataclasses
import math
import typing
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

AUTO = "auto"
_TRUE, _FALSE = ("true", "yes", "on", "1"), ("false", "no", "off", "0")


class ConfigError(ValueError):
    """A config file or a flag cannot be used. The message says where and why."""


@dataclass(frozen=True)
class Rule:
    """Holds a condition on a value, and the words for it that follow "must be"."""

    holds: Callable[[Any], bool]
    words: str


def at_least(low: float) -> Rule:
    return Rule(lambda value: value >= low, f"at least {low}")


def between(low: float, high: float) -> Rule:
    return Rule(lambda value: low <= value <= high, f"from {low:,} to {high:,}")


def one_of(*choices: Any) -> Rule:
    return Rule(lambda value: value in choices, "one of " + ", ".join(map(str, choices)))


def positive_up_to(high: float) -> Rule:
    return Rule(lambda value: 0 < value <= high, f"above 0 and at most {high:,}")


POSITIVE = Rule(lambda value: value > 0, "above 0")


def option(default: Any, meaning: str, rule: Rule | None = None) -> Any:
    """Declare a field of a settings group."""
    return dataclasses.field(default=default, metadata={"meaning": meaning, "rule": rule})


@dataclass(frozen=True)
class Option:
    name: str
    group: type  # the class that declares it, whose docstring is its heading in the help
    kind: type
    default: Any
    meaning: str
    rule: Rule | None
    takes_auto: bool  # it is declared as `int | str` or `bool | str`

    def parse(self, text: str, where: str) -> Any:
        """Return the value that `text` spells. `None`, as nerf-pytorch saves it, means "not set" and gives None."""
        word = text.strip() if self.kind is str else text.partition("#")[0].strip()
        if word == "None" or (self.kind is not str and word.lower() in ("none", "null")):
            return None
        if self.takes_auto and word.lower() == AUTO:
            return AUTO
        try:
            value = _PARSERS[self.kind](word)
        except ValueError:
            kinds = _KINDS[self.kind] + (f" or {AUTO}" if self.takes_auto else "")
            raise ConfigError(f"{where}: {self.name} must be {kinds}, not {text!r}") from None
        if self.rule and not self.rule.holds(value):
            raise ConfigError(f"{where}: {self.name} must be {self.rule.words}, not {text!r}")
        return value


def options_of(*groups: Any) -> dict[str, Option]:
    """Return the options that these dataclasses declare, by their keys."""
    options = {}
    for group in groups:
        for field in dataclasses.fields(group):
            kind, *others = typing.get_args(field.type) or (typing.cast(type, field.type),)
            options[field.name] = Option(
                field.name, group, kind, field.default, **field.metadata, takes_auto=str in others
            )
    return options


def _boolean(word: str) -> bool:
    if word.lower() not in _TRUE + _FALSE:
        raise ValueError(word)
    return word.lower() in _TRUE


def _number(word: str) -> float:
    if not math.isfinite(value := float(word)):
        raise ValueError(word)
    return value


def _integer(word: str) -> int:
    if word.isdecimal() and len(word) < 19:
        return int(word)
    value = _number(word)
    if not value.is_integer() or abs(value) > 2**53:
        raise ValueError(word)
    return int(value)


def _text(word: str) -> str:
    if not word or "\0" in word or len(word.splitlines()) > 1:
        raise ValueError(word)
    return word


_PARSERS: dict[type, Callable[[str], Any]] = {bool: _boolean, int: _integer, float: _number, str: _text}
_KINDS = {bool: "True or False", int: "a whole number", float: "a number", str: "one line of text"}
