"""Settings that are given as keywords, checked as flags are."""

from collections.abc import Collection, Mapping
from typing import Any

from nerfkit.config.files import suggestion
from nerfkit.config.options import ConfigError
from nerfkit.config.settings import OPTIONS
from nerfkit.data.scene import SPLITS
from nerfkit.errors import InputError


def checked(keywords: Mapping[str, Any], groups: Collection[str] | None = None) -> dict[str, Any]:
    for key in keywords:
        if key not in OPTIONS:
            raise InputError(f"unknown setting {key!r}.{suggestion(key, '')}")
        if groups and OPTIONS[key].group not in groups:
            raise InputError(f"{key} has no effect here. It is a setting for `fit`")
    try:
        return {key: OPTIONS[key].parse(str(value), "keyword") for key, value in keywords.items()}
    except ConfigError as error:
        raise InputError(str(error)) from None


def split_named(split: str) -> str:
    if split not in SPLITS:
        raise InputError(f"no split is called {split!r}. There are {', '.join(SPLITS)}")
    return split
