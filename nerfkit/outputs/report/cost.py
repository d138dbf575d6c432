"""The cost model of a step on several devices. `docs/scaling.md` states it.

n  devices      B  the whole batch      s  the model's size, against the measured one's
"""

from typing import Any, NamedTuple

_PARAMETER_BYTES = 8  # of its value and its gradient
_MICROBATCHES = 4  # for each stage of a pipeline


class Line(NamedTuple):
    """A cost that is linear in a count, such as the batch size."""

    fixed: float
    each: float

    def at(self, count: float) -> float:
        return self.fixed + self.each * count


class Interconnect(NamedTuple):
    latency_s: float
    bytes_per_s: float

    def send_s(self, size: float) -> float:
        return self.latency_s + size / self.bytes_per_s

    def all_reduce_s(self, n: int, size: float, calls: float = 1) -> float:
        """Return the seconds of a ring all-reduce. `size` is the bytes of all the calls together."""
        return 2 * (n - 1) * (calls * self.latency_s + size / n / self.bytes_per_s)


class ModelShape(NamedTuple):
    parameters: int
    layers: int  # or levels: the most parts that a pipeline can have
    samples_each: float  # evaluated for each unit of the batch
    boundary_bytes: int  # of a sample, between two layers
    activation_bytes: int  # of a sample, kept for the backward pass
    is_dense: bool  # whether work grows with the size. A hash table's does not.
    moment_bytes: float = 8  # of the optimiser, for each parameter


class Costs(NamedTuple):
    """What the benchmark measured of one model. The fields' names are keys of `scaling.json`."""

    unit: str  # of its batch
    batch: int
    alone_s: Line  # a step of a lone device, by B
    own_s: Line  # a rank's work before the exchange, by B / n
    shared_s: Line  # what every rank does after it, by B
    reductions: float  # all-reduces in a step
    reduced_bytes: float
    gathers: float
    gathered_bytes: Line  # from each rank, by B / n
    shape: ModelShape
    exchanges: float = 0.0  # those of the gathers that send no lengths first

    def as_json(self) -> dict[str, Any]:
        parts = self._asdict().items()
        return {name: part._asdict() if isinstance(part, Line | ModelShape) else part for name, part in parts}

    @classmethod
    def of(cls, entries: dict[str, Any]) -> "Costs":
        entries = cls._field_defaults | entries
        return cls._make(
            kind(**entries[name]) if kind in (Line, ModelShape) else kind(entries[name])
            for name, kind in cls.__annotations__.items()
        )


class Setting(NamedTuple):
    n: int
    batch: float
    size: float
    link: Interconnect


class Forecast(NamedTuple):
    step_s: float
    link_s: float  # the part of that spent communicating
    memory_bytes: float  # on each device, without the images and the program


def alone_s(costs: Costs, setting: Setting) -> float:
    return costs.alone_s.at(setting.batch) * _work_factor(costs, setting)


def data_parallel(costs: Costs, setting: Setting, is_sharded: bool = False) -> Forecast:
    n, batch, size, link = setting
    parameter_bytes = _PARAMETER_BYTES + costs.shape.moment_bytes / (n if is_sharded else 1)
    memory = costs.shape.parameters * size * parameter_bytes + _activation_bytes(costs, setting) / n
    if n == 1:
        return Forecast(alone_s(costs, setting), 0.0, memory)
    # A gather is an all-reduce of the lengths, and then a broadcast from each rank.
    gathered = costs.gathered_bytes.at(batch / n)
    link_s = link.all_reduce_s(
        n, costs.reduced_bytes * size, costs.reductions + costs.gathers - costs.exchanges
    )
    link_s += n * (costs.gathers * link.latency_s + gathered / link.bytes_per_s)
    if is_sharded:  # the ranks also exchange the updated weights
        link_s += n * link.send_s(gathered if costs.gathers > 0.5 else 4 * costs.shape.parameters * size / n)
    compute_s = (costs.own_s.at(batch / n) + costs.shared_s.at(batch)) * _work_factor(costs, setting)
    return Forecast(compute_s + link_s, link_s, memory)


def tensor_split(costs: Costs, setting: Setting) -> Forecast | None:
    """Forecast tensor parallelism: an all-reduce each way for every second dense layer, or one for a hash table."""
    n = setting.n
    if n > costs.shape.layers and not costs.shape.is_dense:
        return None
    calls = costs.shape.layers if costs.shape.is_dense else 2
    boundary = _boundary_bytes(costs, setting)
    link_s = setting.link.all_reduce_s(n, calls * boundary, calls)
    memory = _split_memory(costs, setting) + (boundary if n > 1 else 0)
    return Forecast(alone_s(costs, setting) / n + link_s, link_s, memory)


def pipeline_split(costs: Costs, setting: Setting) -> Forecast | None:
    """Forecast a pipeline: m microbatches take m + n - 1 turns, each passing activations and gradients on."""
    n = setting.n
    m = _MICROBATCHES * n
    if n > costs.shape.layers:
        return None
    link_s = (m + n - 1) * 2 * setting.link.send_s(_boundary_bytes(costs, setting) / m) if n > 1 else 0.0
    step_s = (m + n - 1) / m * alone_s(costs, setting) / n + link_s
    return Forecast(step_s, link_s, _split_memory(costs, setting))


def _split_memory(costs: Costs, setting: Setting) -> float:
    state = costs.shape.parameters * setting.size * (_PARAMETER_BYTES + costs.shape.moment_bytes)
    return (state + _activation_bytes(costs, setting)) / setting.n


def _work_factor(costs: Costs, setting: Setting) -> float:
    return setting.size if costs.shape.is_dense else 1.0


def _boundary_bytes(costs: Costs, setting: Setting) -> float:
    samples = setting.batch * costs.shape.samples_each
    return samples * costs.shape.boundary_bytes * _work_factor(costs, setting) ** 0.5


def _activation_bytes(costs: Costs, setting: Setting) -> float:
    return _boundary_bytes(costs, setting) * costs.shape.activation_bytes / costs.shape.boundary_bytes
