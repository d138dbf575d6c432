"""Listing the Gaussians that may reach each tile, and sorting a tile's list by depth.

Neighbouring Gaussians are neighbours in memory, so the lists fill in runs, and each is then sorted within the cache.
No order depends on the threads.
"""

import numpy as np

from nerfkit.compute.jit import Array, stage
from nerfkit.compute.vectors import NATIVE, fetch_add, lowest_bit

from ..types import REST, ROW
from .layout import BOTTOM, DEPTH_BITS, LEFT, RIGHT, TOP, TiledView, TileScratch
from .projection import prefetch_ahead, project_lanes


@stage
def project(gaussians: tuple, numbers: Array, has_rest: int, frame: TiledView, counter: Array) -> int:
    """Project parts of the Gaussians, and count each part's entries in each tile. Returns how many are drawn."""
    boxes = frame.boxes
    size = frame.width, frame.height
    count = 0
    while True:
        part = fetch_add(counter)
        if part >= len(frame.places):
            break
        counts = frame.places[part]
        for first in range(frame.parts[part], frame.parts[part + 1], NATIVE):
            drawn = project_lanes(
                gaussians, first, boxes.shape[1], numbers, has_rest, size, frame.projected, boxes
            )
            prefetch_ahead(gaussians[0], first, ROW)
            if drawn and has_rest:
                prefetch_ahead(gaussians[1], first, REST)
            while drawn:
                index = np.uint64(first + lowest_bit(drawn))
                drawn &= drawn - 1
                count += 1
                left, right = boxes[LEFT, index], boxes[RIGHT, index]
                for row in range(boxes[TOP, index], boxes[BOTTOM, index] + 1):
                    tile = row * frame.across + left
                    while tile <= row * frame.across + right:
                        counts[np.uint64(tile)] += 1
                        tile += 1
    return count


@stage
def fill(frame: TiledView, counter: Array) -> None:
    """Write the entries of parts of the Gaussians."""
    boxes, entries = frame.boxes, frame.entries
    while True:
        part = fetch_add(counter)
        if part >= len(frame.places):
            break
        places = frame.places[part]
        slot = frame.first_slots[part]
        for index in range(np.uint64(frame.parts[part]), np.uint64(frame.parts[part + 1])):
            if boxes[RIGHT, index] < 0:
                continue
            left, right = boxes[LEFT, index], boxes[RIGHT, index]
            for row in range(boxes[TOP, index], boxes[BOTTOM, index] + 1):
                tile = row * frame.across + left
                while tile <= row * frame.across + right:
                    place = np.uint64(places[np.uint64(tile)])
                    places[np.uint64(tile)] += 1
                    entries[place, 0] = boxes[DEPTH_BITS, index]
                    entries[place, 1] = index
                    entries[place, 2] = slot
                    slot += 1
                    tile += 1


@stage
def slots_of(frame: TiledView, index: int) -> int:
    """Return the count of a Gaussian's entries."""
    boxes = frame.boxes
    if boxes[RIGHT, index] < 0:
        return 0
    across = boxes[RIGHT, index] - boxes[LEFT, index] + 1
    return across * (boxes[BOTTOM, index] - boxes[TOP, index] + 1)


@stage
def sort_by_depth(entries: Array, scratch: TileScratch) -> int:
    """Radix sort a tile's entries. Returns the row of `scratch.keys` that holds the result."""
    count = np.uint64(len(entries))
    histograms = scratch.histograms
    row = 0
    histograms[:] = 0
    for place in range(count):
        bits = np.int64(entries[place, 0])
        scratch.keys[0, place] = bits << 32 | np.int64(place)
        for digit in range(4):
            histograms[digit, np.uint64(bits >> 8 * digit & 255)] += 1
    for digit in range(4 if count else 0):
        keys, spare = scratch.keys[row], scratch.keys[1 - row]
        starts = histograms[digit]
        shift = 32 + 8 * digit
        if starts[keys[0] >> shift & 255] == len(entries):
            continue
        total = 0
        for value in range(256):
            starts[value], total = total, total + starts[value]
        for place in range(count):
            key = keys[place]
            bucket = np.uint64(key >> shift & 255)
            spare[np.uint64(starts[bucket])] = key
            starts[bucket] += 1
        row = 1 - row
    return row
