"""Threads that each take whole images through a model.

Splitting every small operation across cores makes them wait for each other, and moves
activations between their caches. One image per core does neither, and gives an image the same
arithmetic whatever else is in its batch.
"""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

# Python's share of a program runs under one lock, which more workers than this would queue for.
_MOST_WORKERS = 8


def worker_count() -> int:
    threads = torch.get_num_threads()
    threads_each = -(-threads // _MOST_WORKERS)
    return threads // threads_each


def _heap_anchor() -> torch.UntypedStorage | None:
    """A block that lies past 450 MB of this thread's heap, none of which is touched here.

    glibc hands a heap's free end back to the system. Each image would then take its memory anew,
    a page fault at a time, which is up to a tenth of a gradient's time.
    """
    block = partial(torch.UntypedStorage, 30 * 2**20, device="cpu")
    try:
        block()  # once freed, its like come from the heap
        return [block() for _ in range(16)][-1]
    except RuntimeError:  # a limit on address space
        return None


class Workers:
    def __init__(self) -> None:
        self.count = worker_count()
        threads = torch.get_num_threads()
        self._pool = ThreadPoolExecutor(self.count, thread_name_prefix="lpaa-gradient")
        all_started = threading.Barrier(self.count)

        def start(_: int) -> object:
            torch.get_num_threads()  # a thread's first use of PyTorch resets its count
            torch.set_num_threads(threads // self.count)
            torch.set_grad_enabled(False)
            all_started.wait(timeout=60)
            return _heap_anchor()

        try:
            self._anchors = self.map(start, range(self.count))
        finally:
            torch.set_num_threads(threads)  # also the default of threads yet to start

    def map[Item, Outcome](
        self, function: Callable[[Item], Outcome], items: Iterable[Item]
    ) -> list[Outcome]:
        return list(self._pool.map(function, items))
