"""Rectangles that cover a grid of images × rows. An image's rows come in their order."""

import math
from collections.abc import Iterator

Block = tuple[slice, range]
"""Some images, and some of the rows that each of them has."""

MOST_ROWS_PER_CORE = 8


def even_blocks(images: int, rows_each: int, limit: int) -> Iterator[Block]:
    """Of about equal size, up to the limit."""
    for block in _parts(images, even_size(images, limit)):
        for rows in _parts(rows_each, even_size(rows_each, limit // len(block))):
            yield slice(block.start, block.stop), rows


def tapering_blocks(images: int, rows_each: int, unit: int, cores: int) -> Iterator[Block]:
    """Large at first, to share the price of each operation, then small, so that cores end together.

    All but an image's last have whole units, whose size is a power of two.
    """
    for block in _halving_parts(images, unit):
        done = 0
        while done < rows_each:
            left = (images - block.start) * rows_each - done * len(block)
            units = max(1, min(MOST_ROWS_PER_CORE, left // (2 * cores)) // unit)
            rows = range(done, done := min(done + units * unit // len(block), rows_each))
            yield slice(block.start, block.stop), rows


def even_size(total: int, limit: int) -> int:
    return math.ceil(total / math.ceil(total / limit))


def _halving_parts(total: int, size: int) -> Iterator[range]:
    first = 0
    while first < total:
        while size > total - first:
            size //= 2
        yield range(first, first := first + size)


def _parts(total: int, size: int) -> Iterator[range]:
    return (range(first, min(first + size, total)) for first in range(0, total, size))
