"""How a model is asked to render."""

from collections.abc import Callable
from typing import NamedTuple


class Look(NamedTuple):
    # Called between pieces. It may raise to abandon a long render.
    between: Callable[[], None] = lambda: None
    depth: bool = True  # if False, the depth may be left 0
    # The hash model then merges no faint samples, so that the picture is a smooth function of the field and the rays.
    exact: bool = False
