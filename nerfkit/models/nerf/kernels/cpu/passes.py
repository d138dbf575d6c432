"""One thread's share of the forward and the backward pass.

The thread works on up to HELD rays, and advances each by a few tiles. That block of tiles goes
through one layer after another, while the layer's weights are in the cache. A ray that has ended or turned
opaque is replaced by the next one.
"""

import math
from typing import NamedTuple

import numpy as np

from nerfkit.compute.jit import Array, stage
from nerfkit.compute.vectors import fetch_add, lowest_bit

from ..chain import NO_SIDE, POSITION
from . import layout
from . import tiles as tile_ops
from .layout import BLOCK, HELD, HIDDEN, OUTPUTS, SIDE, SIDE_KIND, WEIGHT_AT, Buffers, ChainPlan
from .tiles import PANEL, ROWS, SLOTS, fetch

# The columns of `Activations.places`: a list's first element, and its entries without and with the side input's.
START, HIDDEN_COUNT, COUNT = range(3)


class Query(NamedTuple):
    """What the threads of a forward pass share."""

    points: Array  # these four are as in `Samples`
    lengths: Array
    noise: Array
    views: Array
    first_sample: Array  # [R + 1] of each ray
    first_tile: Array  # [R + 1]
    position_octaves: int
    view_octaves: int
    opaque: float  # the optical thickness at which a ray stops
    density: Array  # [N] the results
    colour: Array  # [N, 3]
    counters: Array  # [2, 8] int64: the next ray, and the next slab


class Activations(NamedTuple):
    """Each layer's input for each tile. Unless they are `kept`, a thread's next block replaces its last."""

    lists: Array  # the slabs, of which each thread starts with the one of its number
    places: Array  # [tiles, layers, 3] int64
    kept: bool


@stage
def forward(
    plan: ChainPlan, weights: Array, query: Query, saved: Activations, thread: int, scratch: Buffers
) -> int:
    """Shade rays until none is left, and return the number of samples evaluated."""
    first_sample = query.first_sample
    held, thickness, tiles = scratch.rays, scratch.thickness, scratch.tiles
    holding = evaluated = 0
    free = thread * plan.slab
    while True:
        while holding < HELD:
            ray = fetch_add(query.counters[0])
            if ray >= len(query.views):
                break
            if first_sample[ray + 1] > first_sample[ray]:
                held[holding, 0], held[holding, 1] = ray, first_sample[ray]
                thickness[holding] = 0.0
                holding += 1
        if holding == 0:
            return evaluated

        used = 0
        for slot in range(holding):
            ray = held[slot, 0]
            for _ in range(BLOCK // holding):  # the last few rays take more tiles, to fill the block
                first, end = held[slot, 1], min(held[slot, 1] + ROWS, first_sample[ray + 1])
                if first == end:
                    break
                _encode_tile(query, ray, first, end, scratch.sides[used])
                own = query.first_tile[ray] + (first - first_sample[ray]) // ROWS
                tiles[used, 0] = own if saved.kept else thread * BLOCK + used
                tiles[used, 1], tiles[used, 2] = slot, first
                held[slot, 1] = end
                used += 1
                evaluated += end - first

        end = _run_chain(plan, weights, saved, used, free, query.counters[1], scratch)
        free = end if saved.kept else free

        for index in range(used):
            slot, first = tiles[index, 1], tiles[index, 2]
            for sample in range(first, min(first + ROWS, held[slot, 1])):
                result = scratch.results[index, sample - first]
                if result[3] != 0 and not thickness[slot] > query.opaque:
                    query.density[sample] = result[3]
                    thickness[slot] += result[3] * query.lengths[sample]
                    for channel in range(3):
                        query.colour[sample, channel] = 1 / (1 + math.exp(-result[channel]))

        going = 0
        for slot in range(holding):
            if held[slot, 1] < first_sample[held[slot, 0] + 1] and not thickness[slot] > query.opaque:
                held[going, 0], held[going, 1] = held[slot, 0], held[slot, 1]
                thickness[going] = thickness[slot]
                going += 1
        holding = going


@stage
def _run_chain(
    plan: ChainPlan, weights: Array, saved: Activations, used: int, free: int, slabs: Array, scratch: Buffers
) -> int:
    """Fill in the `results` of a block's tiles. Their lists go from `free` on, and their end is returned."""
    table = plan.table
    last = len(table) - 1
    dense, stride = scratch.dense, scratch.dense.shape[1]
    # A layer's product gives the next one's list, and the first list needs none.
    for index in range(-1, last + 1):
        for tile in range(used):
            places = saved.places[scratch.tiles[tile, 0]]
            if index >= 0:
                layer = table[index]
                entries, count = saved.lists[places[index, START] :], places[index, COUNT]
                panels = weights[layer[WEIGHT_AT] // plan.packing :]
                floor = 0.0 if index < last else -math.inf
                sizes = (PANEL, PANEL * (layer[HIDDEN] + layer[SIDE] + 1)), layer[OUTPUTS]
                tile_ops.multiply(entries, count, panels, *sizes, floor, dense, stride, scratch.pairs)
            for row in range(ROWS):
                if index == last - 1:  # the density is unit 0 of the head
                    scratch.results[tile, row, 3] = dense[row, 0]
                for channel in range(3 if index == last else 0):
                    scratch.results[tile, row, channel] = dense[row, channel]
            if index == last:
                continue
            layer = table[index + 1]
            _fetch_share(weights, layer, plan.packing, tile, used)
            if free % plan.slab + plan.longest >= plan.slab:
                free = fetch_add(slabs) * plan.slab
            entries = saved.lists[free:]
            place = places[index + 1]
            count = place[HIDDEN_COUNT] = _list_units(dense, layer[HIDDEN], 0, entries, 0)
            if layer[SIDE_KIND] != NO_SIDE:
                side = scratch.sides[tile, int(layer[SIDE_KIND] != POSITION)]
                count = _list_units(side, layer[SIDE], layer[HIDDEN], entries, count)
            tile_ops.set_bias_entry(entries, count, layer[HIDDEN] + layer[SIDE])
            place[START], place[COUNT] = free, count + 1
            free += (count + 1) * SLOTS // plan.packing
    return free


@stage
def _list_units(dense: Array, width: int, first_unit: int, entries: Array, count: int) -> int:
    """Append the columns of `dense` that are not zero to a list of `count` entries, and return its new count."""
    for left in range(0, width, PANEL):
        bits = tile_ops.used_units(dense, dense.shape[1], left)
        while bits:
            column = left + lowest_bit(bits)
            tile_ops.set_entry(entries, count, dense, dense.shape[1], column, first_unit + column)
            bits = bits & bits - 1
            count = count + 1
    return count


@stage
def _fetch_share(packed: Array, layer: Array, packing: int, part: int, parts: int) -> None:
    """Prefetch one of `parts` equal shares of a layer's weights, or of their gradient."""
    share = (layer[HIDDEN] + layer[SIDE] + 1) * layer[OUTPUTS] // (packing * parts)
    fetch(packed, layer[WEIGHT_AT] // packing + part * share, share)


@stage
def _encode_tile(query: Query, ray: int, first: int, end: int, sides: Array) -> None:
    _encode(query.views[ray], query.view_octaves, sides[1, 0, 1:])
    for row in range(ROWS):
        sample = min(first + row, end - 1)  # a short tile repeats its last sample, which adds no units
        _encode(query.points[sample], query.position_octaves, sides[0, row])
        for column in range(sides.shape[2]):
            sides[1, row, column] = sides[1, 0, column]
        sides[1, row, 0] = query.noise[sample]


@stage
def _encode(x: Array, octaves: int, out: Array) -> None:
    count = len(x)
    for axis in range(count):
        out[axis] = x[axis]
        # Each octave doubles the angle and the error, which float64 leaves far below float32's.
        sin, cos = math.sin(np.float64(x[axis])), math.cos(np.float64(x[axis]))
        for octave in range(octaves):
            out[(2 * octave + 1) * count + axis], out[(2 * octave + 2) * count + axis] = sin, cos
            sin, cos = 2 * sin * cos, (cos - sin) * (cos + sin)
    for column in range((2 * octaves + 1) * count, len(out)):
        out[column] = 0


@stage
def tile_gradients(
    query: Query, d_density: Array, d_colour: Array, start: int, stop: int, upstream: Array, is_live: Array
) -> int:
    """Write `chain.chain_gradient` for the tiles of some rays, and which have any. Returns the samples that do."""
    live = 0
    for ray in range(start, stop):
        for tile in range(query.first_tile[ray], query.first_tile[ray + 1]):
            before = live
            for row in range(ROWS):
                sample = query.first_sample[ray] + (tile - query.first_tile[ray]) * ROWS + row
                has_density = sample < query.first_sample[ray + 1] and query.density[sample] != 0
                given = upstream[tile, row]
                for channel in range(3):
                    colour = query.colour[sample, channel] if has_density else 0
                    given[channel] = d_colour[sample, channel] * colour * (1 - colour) if has_density else 0
                given[3] = d_density[sample] if has_density else 0
                live += given[0] != 0 or given[1] != 0 or given[2] != 0 or given[3] != 0
            is_live[tile] = live > before
    return live


@stage
def backward(
    plan: ChainPlan,
    transposed: Array,
    saved: Activations,
    tiles: Array,
    upstream: Array,
    grads: Array,
    scratch: Buffers,
) -> None:
    """Write the gradient of the packed weights, summed over `tiles`, to `grads`.

    `upstream` is [all the tiles, ROWS, 4]: the gradients of the three logits and of the density.
    """
    for index in range(len(grads)):
        grads[index] = 0
    table = plan.table
    gradients, counts = scratch.gradients, scratch.counts
    for first in range(0, len(tiles), layout.BACKWARD_BLOCK):
        block = tiles[first : first + layout.BACKWARD_BLOCK]
        for tile in range(len(block)):
            counts[tile] = 3
            for channel in range(3):
                tile_ops.set_entry(gradients[tile], channel, upstream[block[tile]], 4, channel, channel)
        for index in range(len(table) - 1, -1, -1):
            _add_weight_gradients(plan, index, transposed, saved, block, grads, scratch)
            if index:
                _pass_back(plan, index, transposed, saved, block, upstream, grads, scratch)
    for index in range(len(table)):
        if table[index, SIDE_KIND] == POSITION:
            _transpose_positions(table[index], grads)


@stage
def _pass_back(
    plan: ChainPlan,
    index: int,
    transposed: Array,
    saved: Activations,
    block: Array,
    upstream: Array,
    grads: Array,
    scratch: Buffers,
) -> None:
    """Replace a block's gradients for a layer's outputs with those for its inputs.

    Only the inputs that are not zero need one. A few tiles have fewer than half of them between them, so the weights of
    those are first copied side by side.
    """
    layer = plan.table[index]
    dense, stride = scratch.dense, scratch.dense.shape[1]
    gradients, counts = scratch.gradients, scratch.counts
    marks, columns = (scratch.marks[0], scratch.marks[1]), scratch.columns
    weights, down = transposed[layer[WEIGHT_AT] // plan.packing :], scratch.compacted.shape[1] * plan.packing
    for first in range(0, len(block), layout.GROUP):
        group = range(first, min(first + layout.GROUP, len(block)))
        for tile in group:
            place = saved.places[block[tile], index]
            tile_ops.mark_units(gradients[tile], counts[tile], marks[0])
            tile_ops.mark_units(saved.lists[place[START] :], place[HIDDEN_COUNT], marks[1])
        sizes = layer[OUTPUTS], layer[HIDDEN]
        width = tile_ops.compact(weights, *sizes, marks, columns[0], columns[1], scratch.compacted, down)
        for tile in group:
            place, before = saved.places[block[tile], index], saved.places[block[tile], index - 1]
            fetch(saved.lists, before[START], before[COUNT] * SLOTS // plan.packing)
            dy = gradients[tile]
            tile_ops.multiply(
                dy,
                counts[tile],
                scratch.compacted,
                (down, PANEL),
                width,
                -math.inf,
                dense,
                stride,
                scratch.pairs,
            )
            _fetch_share(grads, plan.table[index - 1], 1, tile, len(block))
            entries, counts[tile] = saved.lists[place[START] :], place[HIDDEN_COUNT]
            # The density is unit 0 of the head, and is not zero in any tile that has a gradient.
            for row in range(ROWS if index == len(plan.table) - 1 else 0):
                dense[row, 0] = upstream[block[tile], row, 3]
            tile_ops.relu_backward(entries, counts[tile], dense, stride, columns[0], dy)


@stage
def _add_weight_gradients(
    plan: ChainPlan,
    index: int,
    transposed: Array,
    saved: Activations,
    block: Array,
    grads: Array,
    scratch: Buffers,
) -> None:
    """Add a block's gradient for one layer. Successive tiles are on one ray, so they share rows of a panel.

    The encoded position has no zeros, so for it the outputs' list is walked instead. That part comes out transposed.
    """
    layer = plan.table[index]
    hidden, height = layer[HIDDEN], layer[HIDDEN] + layer[SIDE] + 1
    has_position = layer[SIDE_KIND] == POSITION
    expanded, stride = scratch.expanded, scratch.expanded.shape[2]
    size = SLOTS // plan.packing  # of an entry
    for first in range(0, len(block), layout.GROUP):
        group = range(first, min(first + layout.GROUP, len(block)))
        for tile in group:
            entries, count = scratch.gradients[tile], scratch.counts[tile]
            tile_ops.expand(entries, count, 0, layer[OUTPUTS], expanded[tile - first], stride)
            _fetch_share(transposed, layer, plan.packing, tile, len(block))
        for left in range(0, layer[OUTPUTS], PANEL):
            panel = grads[layer[WEIGHT_AT] + left * height :]
            for tile in group:
                place = saved.places[block[tile], index]
                entries, dy = saved.lists[place[START] :], expanded[tile - first, 0, left:]
                count = place[HIDDEN_COUNT] if has_position else place[COUNT]
                tile_ops.add_weight_gradient(entries, count, dy, stride, panel, 0)
                if has_position:  # the bias
                    tile_ops.add_weight_gradient(
                        entries[(place[COUNT] - 1) * size :], 1, dy, stride, panel, 0
                    )
        for tile in group if has_position else range(0):
            place, positions = saved.places[block[tile], index], expanded[0]
            entries = saved.lists[place[START] + place[HIDDEN_COUNT] * size :]
            tile_ops.expand(
                entries, place[COUNT] - place[HIDDEN_COUNT] - 1, hidden, layer[SIDE], positions, stride
            )
            dy, count = scratch.gradients[tile], scratch.counts[tile]
            for left in range(0, layer[SIDE], PANEL):
                squares = grads[layer[WEIGHT_AT] + (hidden + left) * PANEL :]
                tile_ops.add_weight_gradient(
                    dy, count, positions[0, left:], stride, squares, (height - PANEL) * PANEL
                )


@stage
def _transpose_positions(layer: Array, grads: Array) -> None:
    """Transpose each square of PANEL x PANEL in the gradient of a layer's weights for the encoded position."""
    for left in range(0, layer[OUTPUTS], PANEL):
        panel = grads[layer[WEIGHT_AT] + left * (layer[HIDDEN] + layer[SIDE] + 1) :]
        for top in range(layer[HIDDEN], layer[HIDDEN] + layer[SIDE], PANEL):
            square = panel[top * PANEL :]
            for row in range(PANEL):
                for column in range(row):
                    one, other = row * PANEL + column, column * PANEL + row
                    square[one], square[other] = square[other], square[one]
