"""What the classic model's trainer on a card takes and gives.

R  rays      S  stratified samples      K  added samples
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from nerfkit.cameras.rays import Rays
from nerfkit.kernels.types import Network, Work


class Album(NamedTuple):
    """The training images."""

    rgba: Tensor  # [pixels, 4] uint8
    starts: Tensor  # [images] int64: each one's first pixel
    cameras: Tensor  # [images, ROW_LENGTH] float32


class Window(NamedTuple):
    """A batch's pixels: a stretch of an endless shuffle of a rectangle of them."""

    key: int
    position: int  # of the batch's first ray, in the shuffle
    start: int  # the rectangle's first pixel
    size: int  # its count of pixels
    columns: int
    stride: int  # from one of its rows to the next


class Batch(NamedTuple):
    window: Window
    keys: tuple[int, int]  # of the jitter and of the noise
    table: Tensor | None = None  # [R, 9] origins, directions and colours, if the host drew them


class Grid(NamedTuple):
    cells: Tensor  # [X, Y, Z] bool
    low: Tensor  # [3]
    side: float
    probes: Tensor  # [P, S] depths. A stratified sample is evaluated if any of its P is in an occupied cell.


class Course(NamedTuple):
    """What stays the same through a run. Its tensors are on the card, and its functions must not leave it."""

    networks: Sequence[Network]
    rays: int  # in a batch
    even: Tensor  # [S] depths
    steady: Tensor  # [K] the uniform numbers of the resampling, unless it `perturbs`
    perturbs: bool
    noise: float
    background: float
    warp: Callable[[Rays], tuple[Rays, Tensor]]  # to the rays that are sampled, and their [R, 3] views
    frame: Tensor  # [4] the point at the networks' origin, and `scale`
    scale: float
    is_sharded: bool
    scout_every: int = 0  # one ray in this many ignores the grid
    observe: Callable[[Rays, Tensor, Tensor], None] | None = None  # takes [R, S] depths and densities

    @property
    def added(self) -> int:
        return len(self.steady)


class Moments(NamedTuple):
    """The optimiser's whole state, with a tensor for each of the networks' parameters."""

    means: list[Tensor]
    squares: list[Tensor]
    steps: int
    loss_scale: float
    calm: int  # good steps since the scale last changed


class Lesson(NamedTuple):
    """Of a step. A card reports one from a few steps ago."""

    errors: list[float]  # each network's mean square
    alive: dict[int, bool]  # for each network that was asked, whether it had any density
    taken: bool  # False if the gradient was not finite


class Trainer(Protocol):
    @property
    def draws_rays(self) -> bool:
        """Else each Batch needs its table."""

    def enter(self, grid: Grid) -> None:
        """Only its cells may differ from those of the one before."""

    def learn(self, batches: Sequence[Batch], step: int, rate: float, clip: float, work: Work) -> Lesson: ...

    def moments(self) -> Moments: ...

    def restore(self, moments: Moments) -> None: ...
