"""Reading a JSON file within the limits."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from nerfkit.config.files import decode_text
from nerfkit.data.limits import MOST_JSON_BYTES, MOST_JSON_DEPTH
from nerfkit.errors import InputError

_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?')


def read_json(path: Path) -> Any:
    try:
        if path.stat().st_size > MOST_JSON_BYTES:
            raise InputError(f"{path}: over the limit of {MOST_JSON_BYTES >> 20} MB for a JSON file")
        text = decode_text(path.read_bytes())
        if _depth(text) > MOST_JSON_DEPTH:
            raise InputError(f"{path}: nested deeper than the limit of {MOST_JSON_DEPTH} levels")
        return json.loads(text)
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except ValueError as error:
        raise InputError(f"{path}: not valid JSON ({error})") from None


def _depth(text: str) -> int:
    brackets = np.frombuffer(re.sub(r"[^][{}]+", "", _STRING.sub("", text)).encode(), np.uint8)
    return int(np.where(np.isin(brackets, list(b"[{")), 1, -1).cumsum(dtype=np.int32).max(initial=0))
