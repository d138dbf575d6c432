"""The hash model's step on a card.

It is a graph for each part of the batch and one for the update. None reads anything back or copies anything in.
"""

import functools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from nerfkit.host.team import Team
from nerfkit.kernels.cuda.adam import Adam, Group, Recipe
from nerfkit.kernels.cuda.hashgrid import choosing, compositing, encoding, layout, rays
from nerfkit.kernels.cuda.hashgrid.stage import Stage, as_table
from nerfkit.kernels.cuda.replay import Late, Replayer, Stopwatch
from nerfkit.kernels.cuda.residence import moved_in
from nerfkit.kernels.hash_types import (
    DECAYS,
    EPSILON_SQUARED,
    TILE_MEMORY,
    Deck,
    Draw,
    Ledger,
    Outcome,
    Pictures,
    Rates,
    Source,
    count_work,
)
from nerfkit.kernels.reference.hashgrid.marching import forces
from nerfkit.kernels.reference.hashgrid.rays import draw_rays
from nerfkit.kernels.room import Room
from nerfkit.kernels.types import Work, stretches

RECIPE = Recipe(DECAYS, 0.0, EPSILON_SQUARED, corrects_bias=False)
_HEADROOM, _FADE = 1.5, 0.99  # over the most samples a ray of late, which is forgotten at this rate


class Learner:
    def __init__(
        self,
        stage: Stage,
        replayer: Replayer,
        room: Room,
        team: Team,
        source: Source,
        ledger: Ledger,
        loss_scale: float,
    ) -> None:
        self._stage, self._replayer, self._room, self._team = stage, replayer, room, team
        self.source, self._ledger, self._is_settled = source, ledger, True
        zeros = functools.partial(torch.zeros, device=stage.device)
        net = stage.net
        tiles = len(source.deck.weights)
        self._for_table, self._for_weights = zeros(net.table.shape), zeros(len(net.weights)).view(-1, 8)
        self._touched = zeros(len(net.table), dtype=torch.uint8)
        self._adam = Adam(RECIPE, loss_scale if stage.dtype == torch.float16 else None, stage.device, team)
        self._groups = self._grouped()
        # `worth` and `errors` begin with a spare, for the rays that have no tile to record.
        cards = zeros(2 * len(source.deck.cards), dtype=torch.int32)
        self._deck = Deck(cards, zeros(tiles), zeros(tiles + 1), zeros(tiles + 1))
        self._deal()
        self._shots, self._record = zeros(0, int(layout.ROW)), zeros(0, 2)
        # This rank's samples evaluated, samples kept and rays dropped; and all the ranks' samples kept.
        self._tally, self._figures = zeros(4), zeros(5)
        self._forces, self._new_forces = (zeros(ledger.forces.shape, dtype=torch.float64) for _ in range(2))
        self._late, self._samples_a_ray = Late(self._figures), math.inf
        self._images = source.pictures.tiles[:, 0].to(stage.device).long()
        self._pictures: Pictures | None = moved_in(source.pictures, stage.device)

    def learn(self, source: Source, ledger: Ledger, draw: Draw, rates: Rates, work: Work) -> Outcome:
        stage, team = self._stage, self._team
        self._take_up(source, ledger, draw.rays)
        stage.whole.set((layout.KEY, draw.key), (layout.RAYS, draw.rays), (layout.OPEN_LEVELS, rates.levels))
        numbers = draw.tint, draw.tighten, rates.table, rates.weights, rates.clip
        stage.real.set(*enumerate(numbers, int(layout.TINT)))
        with Stopwatch(stage.device) as watch:
            self._room.retrying(lambda: self._trace_share(draw), self._forget_gradients)
        self._adam.add_ranks(self._groups)
        team.sum_(self._record)
        team.sum_(self._tally[3:])
        self._replayer.run("update", self._update)
        self._adam.share_out(self._groups)

        figures, note, is_new = self._late.exchange(self._figures, rays=draw.rays, watch=watch)
        error, evaluated, kept, dropped, all_kept = figures
        count_work(work, int(evaluated), int(kept), backward=True)
        work.card_s += note["watch"].seconds()
        work.dropped += int(dropped) * is_new
        before = 0 if self._samples_a_ray == math.inf else _FADE * self._samples_a_ray
        self._samples_a_ray = max(kept / max(1, len(team.share(note["rays"]))), before)
        return Outcome(error, int(all_kept), note["rays"])

    def settle(self) -> None:
        if not self._is_settled:
            self.source.deck.errors.copy_(self._deck.errors[1:])
            self._ledger.forces.add_(self._forces.cpu())
            self._forces.zero_()
        self._is_settled = True

    def _take_up(self, source: Source, ledger: Ledger, count: int) -> None:
        """Bring the card's copies up to date. Between one `settle` and the next there is nothing to do."""
        if any(new is not old for new, old in zip(ledger, self._ledger, strict=True)):
            self._ledger = ledger
            self._groups = self._grouped()
            self._replayer.clear()
        if source is not self.source:
            self.source = source
            self._deal()
        if self._is_settled and self._pictures:
            self._pictures.cameras.copy_(source.pictures.cameras)
        if count >= len(self._record):
            self._record = self._record.new_zeros(2 << count.bit_length(), 2)
            self._replayer.clear()
        self._is_settled = False

    def _grouped(self) -> list[Group]:
        net = self._stage.net
        real = self._stage.real
        table = self._ledger.table
        weights = self._ledger.weights.view(2, -1, 8)
        return [
            Group(
                net.table, self._for_table, table[:, 0], table[:, 1], real[layout.TABLE_RATE], self._touched
            ),
            Group(
                net.weights.view(-1, 8), self._for_weights, weights[0], weights[1], real[layout.WEIGHTS_RATE]
            ),
        ]

    def _deal(self) -> None:
        for ours, theirs, start in zip(self._deck, self.source.deck, (0, 0, 1, 1), strict=True):
            ours[start : start + len(theirs)].copy_(theirs)
        self._stage.whole.set((layout.CARDS, len(self.source.deck.cards)))

    def _forget_gradients(self) -> None:
        self._replayer.clear()
        for tensor in (
            self._for_table,
            self._for_weights,
            self._touched,
            self._tally,
            self._record,
            self._new_forces,
        ):
            tensor.zero_()

    def _trace_share(self, draw: Draw) -> None:
        stage, share = self._stage, self._team.share(draw.rays)
        samples_a_ray = min(max(1.0, _HEADROOM * self._samples_a_ray), int(layout.KEPT_BLOCK))
        most = max(1, min(self._room.rays, stage.most_rays, int(self._room.samples / samples_a_ray)))
        for part in stretches(share, max(draw.parts, math.ceil(len(share) / most))):
            # The kernels pass over what is unused, so a capacity costs only memory, and powers of two will do.
            rows = max(int(layout.RAY_BLOCK), 1 << (len(part) - 1).bit_length())
            capacity = 1 << int(rows * samples_a_ray - 1).bit_length()
            stage.whole.set((layout.FIRST, part.start), (layout.COUNT, len(part)))
            if rows > len(self._shots):
                self._shots = self._shots.new_zeros(rows, int(layout.ROW))
                self._replayer.clear()
            if self._pictures is None:
                self._shots[:rows].copy_(as_table(*draw_rays(self.source, draw, part), rows))
            self._replayer.run((rows, capacity), functools.partial(self._trace, self._shots[:rows], capacity))

    def _trace(self, shots: Tensor, capacity: int) -> None:
        stage, net = self._stage, self._stage.net
        if self._pictures:
            rays.draw(self._pictures, self._deck.cards, *stage.dials, shots)
        paths, views, chosen = stage.choose(shots)
        points, total, fits = choosing.pack(paths, chosen, capacity)
        features = encoding.encode(net, points, total, stage.dtype)
        outputs = stage.network.forward(net.weights, features, points, views, total)
        seen = compositing.forward(shots, chosen, outputs)

        upstream = rays.score(
            shots, seen, fits, self._deck.weights, *stage.dials, self._adam.scale, self._record
        )
        upstream = compositing.backward(
            shots, chosen, outputs, upstream, points, stage.dials, self._ledger.life
        )
        upstream = stage.network.backward(
            net.weights, features, points, views, total, upstream, self._for_weights
        )
        encoding.scatter(net, points, total, upstream, stage.whole.values, self._for_table, self._touched)
        self._tally += torch.stack([chosen.evaluated, chosen.counts, 1 - fits.int(), chosen.counts]).sum(
            dim=1
        )
        if len(self._forces):
            slopes = points.new_zeros(capacity, 3)
            encoding.slopes(net, points, total, upstream, slopes)
            low = stage.real.values[int(layout.LOW) :][:3]
            each = forces(points[:, :3], slopes / self._adam.scale, low, stage.marching.radius)
            images = self._images[shots[:, int(layout.TILE)].long()[points[:, 3].long()]]
            self._new_forces.index_add_(0, images, each.double())

    def _update(self) -> None:
        tiles, errors = self._record[:, 0].long(), self._record[:, 1]
        error = (self._deck.worth[tiles] * errors).sum() / (tiles > 0).sum().clamp(min=1)
        good = self._adam.step(self._groups, self._stage.real[layout.CLIP], error)
        # Of several rays in a tile, the last counts.
        tiles = tiles * (tiles != F.pad(tiles[1:], (0, 1))) * good
        self._deck.errors.scatter_(0, tiles, self._deck.errors[tiles].lerp(errors, TILE_MEMORY))
        self._figures.copy_(torch.cat([error.view(1).masked_fill(~good, math.nan), self._tally]))
        self._forces += self._new_forces.masked_fill(~good, 0)
        for tensor in (self._record, self._tally, self._new_forces):
            tensor.zero_()
