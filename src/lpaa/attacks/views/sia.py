"""SIA's view: a different operator in each of nine blocks."""

from dataclasses import dataclass

from torch import Tensor

from lpaa.attacks.step import Draw
from lpaa.attacks.views import View
from lpaa.attacks.views.sia_blocks import Blocks, block_by_block
from lpaa.attacks.views.sia_gathered import gathered
from lpaa.errors import InputError, require_count


@dataclass(frozen=True, kw_only=True)
class BlockOperators(View):
    """SIA: cut 3 × 3 blocks at random, and give each one of ten operators.

    `operators=7` leaves out resizing, low-pass and channel dropout, as TransferAttack does.
    """

    copies: int = 20
    operators: int = 10

    def __post_init__(self) -> None:
        require_count("copies", self.copies)
        if self.operators not in (7, 10):
            raise InputError(f"operators must be 7 or 10; got {self.operators!r}.")

    def __call__(self, points: Tensor, draw: Draw) -> Tensor:
        if min(points.shape[2:]) < 3:
            raise InputError("sia cuts each side in three, so it needs 3 pixels or more.")
        blocks = Blocks.drawn(draw.keys, points.shape[1:], self.operators)
        # A small image's blocks are not worth an operation each.
        by_blocks = points.is_cpu and points.shape[2:].numel() >= 96 * 96
        return (block_by_block if by_blocks else gathered)(points, draw.keys, blocks)
