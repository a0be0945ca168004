"""Threads that each take whole images through a model.

Splitting every small operation across cores makes them wait for each other, and moves
activations between their caches. One image per core does neither, and gives an image the same
arithmetic whatever else is in its batch.
"""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")

# Python's share of a program runs under one lock, which more workers than this would queue for.
_MOST_WORKERS = 8


def worker_count() -> int:
    threads = torch.get_num_threads()
    threads_each = -(-threads // _MOST_WORKERS)
    return threads // threads_each


class Workers:
    def __init__(self) -> None:
        self.count = worker_count()
        threads = torch.get_num_threads()
        self._pool = ThreadPoolExecutor(self.count, thread_name_prefix="lpaa-gradient")
        all_started = threading.Barrier(self.count)

        def start(_: int) -> None:
            torch.get_num_threads()  # a thread's first use of PyTorch resets its count
            torch.set_num_threads(threads // self.count)
            torch.set_grad_enabled(False)
            all_started.wait(timeout=60)

        try:
            self.map(start, range(self.count))
        finally:
            torch.set_num_threads(threads)  # also the default of threads yet to start

    def map(self, function: Callable[[Item], Outcome], items: Iterable[Item]) -> list[Outcome]:
        return list(self._pool.map(function, items))
