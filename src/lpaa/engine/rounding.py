"""Rows of floats to bytes, in compiled loops. Scales come from the row at hand."""

from collections.abc import Callable

from lpaa.engine.jit import LANES, Index, Lanes, Pointer, Vector, row_kernel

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
    # Pairs that lie far apart need few shuffles or none, if their results may change places.
    for level in (4, 3, 2):
        x = x.sums_and_differences(level)
    for level in (1, 0):
        x = x * x.by_lane([(-1) ** (lane >> level) for lane in lanes]) + x.swapped(level)
    return x


@row_kernel
def rotate_rows(row: Index, width: Index, x: Pointer) -> None:
    """Into the order in which `round_row` leaves a rotated row."""
    x += row * width
    for at in width.lanes():
        if at.mask is None:
            x[at] = rotated(x[at], at).interleaved()


def round_row(
    width: Index, value: Callable[[Lanes], Vector], levels: Pointer, spare: Pointer, reach: Index
) -> Vector:
    """Write a row as levels from 1 to 2 × reach + 1, whole vectors interleaved. Gives the step."""

    def size(at: Lanes) -> Vector:
        spare[Lanes(at.start)] = x = value(at)
        return abs(x)

    most, zero = width.fold(size, Vector.by_bits_at_least).at_least(TINY), (reach + 1).as_float()
    per_step = reach.as_float() / most
    for at in width.lanes():
        if at.mask is None:
            levels.interleave_bytes(at, spare[at] * per_step, zero)
        else:
            levels[at] = spare[Lanes(at.start)] * per_step + zero
    return most * (1 / reach.as_float())
