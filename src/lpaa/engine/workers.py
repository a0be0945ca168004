"""Threads that each take whole images through a model.

Splitting every small operation across cores makes them wait for each other, and moves
activations between their caches. One image per core does neither, and gives an image the same
arithmetic whatever else is in its batch.
"""

import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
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
        self.count, self._is_stopping = worker_count(), False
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

    def fold[Item, Outcome](
        self,
        function: Callable[[Item], Outcome],
        items: Sequence[Item],
        fold: Callable[[Outcome], None],
        meanwhile: Callable[[], None],
    ) -> None:
        """The workers fold the outcomes too, in the items' order, so that sums repeat.

        `meanwhile` runs now and then on the caller's thread, and at the end.
        Nothing is still running when this ends.
        """
        waiting: dict[int, Outcome] = {}
        lock, folded = threading.Lock(), 0

        def run(number: int) -> None:
            nonlocal folded
            waiting[number] = function(items[number])
            with lock:
                while folded in waiting:
                    fold(waiting.pop(folded))
                    folded += 1

        futures, self._is_stopping = [], False
        try:
            for number in range(len(items)):
                futures.append(self._pool.submit(run, number))
            for future in futures:
                while wait([future], timeout=0.1).not_done:
                    meanwhile()
                future.result()
                meanwhile()
        finally:
            self._is_stopping = True
            wait([future for future in futures if not future.cancel()])

    def stop_if_asked(self) -> None:
        """For long work to call, so that an error or a Ctrl-C does not wait for its end."""
        if self._is_stopping:
            raise CancelledError
