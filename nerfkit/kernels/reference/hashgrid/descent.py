"""A training step in stages: the gradient of each part of the batch, their sum over parts and ranks, and Adam.

R  rays      M  entries of the table
"""

import abc
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from nerfkit.host.team import Team
from nerfkit.kernels.hash_types import Draw, HashNet, Ledger, Outcome, Rates, Source
from nerfkit.kernels.reference.hashgrid import adam
from nerfkit.kernels.reference.hashgrid.rays import record_errors
from nerfkit.kernels.types import Work


class Gradient(NamedTuple):
    """What some of a batch's rays ask for. Only touched entries are listed, so little passes between ranks."""

    entries: Tensor  # [M] int64, each at most once
    rows: Tensor  # [M, FEATURES]
    weights: Tensor  # [WEIGHTS]
    tiles: Tensor  # [R], on the CPU like the rest
    errors: Tensor  # [R]
    kept: Tensor  # [1]


class Descent(abc.ABC):
    def __init__(self, net: HashNet, team: Team) -> None:
        self._net = net._replace(table=net.table.detach(), weights=net.weights.detach())
        self._team, self._slots = team, torch.empty(0)

    @abc.abstractmethod
    def _gradients(
        self, source: Source, ledger: Ledger, draw: Draw, rays: range, levels: int, work: Work
    ) -> list[Gradient]:
        """For these of the batch's rays, in order. It also brings `life` and `forces` up to date."""

    def learn(self, source: Source, ledger: Ledger, draw: Draw, rates: Rates, work: Work) -> Outcome:
        own = self._sum(
            self._gradients(source, ledger, draw, self._team.share(draw.rays), rates.levels, work)
        )
        total = self._sum([Gradient(*parts) for parts in self._team.gather(own)])
        norm = math.hypot(float(total.rows.norm()), float(total.weights.norm()))
        if not math.isfinite(norm + float(total.errors.sum())):
            return Outcome(math.nan, int(total.kept), draw.rays)
        entries, rows, weights = total[:3]
        if norm > rates.clip:
            rows, weights = rows * (rates.clip / norm), weights * (rates.clip / norm)

        table = self._net.table
        if len(ledger.table) == len(table):
            self._step_entries(table, ledger.table, entries, rows, rates.table)
        else:
            first = self._team.share(len(table)).start
            owned = ((entries >= first) & (entries < first + len(ledger.table))).nonzero()[:, 0]
            entries = entries[owned]
            self._step_entries(table[first:], ledger.table, entries - first, rows[owned], rates.table)
            for theirs, values in self._team.gather([entries, table.index_select(0, entries)]):
                table.index_copy_(0, theirs, values)
        adam.step(self._net.weights, ledger.weights[0], ledger.weights[1], weights, rates.weights)
        return Outcome(record_errors(source.deck, total.tiles, total.errors), int(total.kept), draw.rays)

    def settle(self) -> None:  # noqa: B027 (nothing here lags behind)
        pass

    def _step_entries(
        self, table: Tensor, moments: Tensor, entries: Tensor, rows: Tensor, rate: float
    ) -> None:
        adam.step_entries(table, moments, entries, rows, rate)

    def _empty_slots(self) -> Tensor:
        """An int32 of -1 for every entry, which its users leave so."""
        if not len(self._slots):
            self._slots = torch.full_like(self._net.table[:, 0], -1, dtype=torch.int32)
        return self._slots

    def _sum(self, parts: Sequence[Gradient]) -> Gradient:
        """Added in order, so that every rank gets the same bits."""
        total = parts[0]
        for part in parts[1:]:
            places = torch.arange(len(total.entries), dtype=torch.int32, device=total.entries.device)
            places = self._empty_slots().index_copy_(0, total.entries, places).index_select(0, part.entries)
            self._slots.index_fill_(0, total.entries, -1)
            known, new = (places >= 0).nonzero()[:, 0], (places < 0).nonzero()[:, 0]
            rows, places = torch.cat([total.rows, part.rows.index_select(0, new)]), places[known].long()
            rows.index_copy_(0, places, rows.index_select(0, places) + part.rows.index_select(0, known))
            total = Gradient(
                torch.cat([total.entries, part.entries[new]]),
                rows,
                total.weights + part.weights,
                torch.cat([total.tiles, part.tiles]),
                torch.cat([total.errors, part.errors]),
                total.kept + part.kept,
            )
        return total
