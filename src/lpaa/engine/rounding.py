"""Rows of floats to bytes, in compiled loops. Scales come from the row at hand."""

from collections.abc import Callable

from lpaa.engine.jit import LANES, LEVELS, Index, Lanes, Pointer, Vector, row_kernel

TINY = 1e-30


def rotated(x: Vector, at: Lanes) -> Vector:
    """Hadamard's rotation of a whole vector. Two rows that both take it keep their product.

    A transformer has a few huge channels, beside which the rest would round to nothing. This
    shares each among its neighbours. Rudin and Shapiro's signs keep a mean from gathering in one.
    """
    lanes = range(LANES)
    if at.mask is not None:
        return x
    x *= x.by_lane([(-1) ** (lane & lane >> 1).bit_count() / LANES**0.5 for lane in lanes])
    for level in LEVELS:
        x = x * x.by_lane([(-1) ** (lane >> level) for lane in lanes]) + x.swapped(level)
    return x


@row_kernel
def rotate_rows(row: Index, width: Index, x: Pointer) -> None:
    x += row * width
    for at in width.lanes():
        x[at] = rotated(x[at], at)


def round_row(
    width: Index, value: Callable[[Lanes], Vector], levels: Pointer, spare: Pointer, reach: Index
) -> Vector:
    """Write a row as levels from 1 to 2 × reach + 1, and return their step."""

    def size(at: Lanes) -> Vector:
        spare[at] = x = value(at)
        return abs(x)

    most, zero = width.fold(size, Vector.by_bits_at_least).at_least(TINY), (reach + 1).as_float()
    per_step = reach.as_float() / most
    for at in width.lanes():
        levels[at] = spare[at] * per_step + zero
    return most * (1 / reach.as_float())
