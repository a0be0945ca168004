"""Floats to bytes and back, in compiled loops. Scales come from the tensor at hand."""

from collections.abc import Callable

from lpaa.engine.jit import LANES, LEVELS, Index, Lanes, Pointer, Vector, kernel, row_kernel

TINY = 1e-30


@kernel
def round_image(
    x: Pointer, height: Index, line: Index, first: Index, padded_line: Index, size: Index,
    levels: Pointer, scales: Pointer, own_scales: Pointer, bias: Pointer, own_bias: Pointer,
    response: Pointer, outputs: Index,
) -> None:  # fmt: skip
    """Fill `size` levels with zero's, then write the lines of x from `first` on.

    Its own scales and bias are the layer's, with the step put in and zero's level taken out.
    """
    sides = x.__getitem__, lambda at: -x[at]
    highest, depth = (height * line).folds(sides, Vector.by_bits_at_least)
    step = ((highest + depth) / 254).at_least(TINY)
    per_step = 1 / step
    zero = (depth * per_step + 0.49).rounded()
    for at in size.lanes():
        levels[at] = zero
    for row in height:
        source, target = x + row * line, levels + first + row * padded_line
        for at in line.lanes():
            target[at] = source[at] * per_step + zero
    for at in outputs.lanes():
        own_scales[at] = scales[at] * step
        own_bias[at] = bias[at] - response[at] * (zero * step)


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


@row_kernel
def restore_rows(row: Index, width: Index, out: Pointer, steps: Pointer, bias: Pointer) -> None:
    out, step = out + row * width, steps[row]
    for at in width.lanes():
        out[at] = out[at] * step + bias[at]
