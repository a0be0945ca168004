"""Run the same work units on dask.distributed. A lost worker's units are redone."""

import logging
import secrets
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch

from lpaa.bench.grid.stages import Stage
from lpaa.bench.grid.units import Unit
from lpaa.bench.grid.workbench import Workbench
from lpaa.errors import InputError, first_line, needs_extra
from lpaa.models.devices import resolve_device

_ONE_AT_A_TIME = threading.Lock()


@contextmanager
def client_for(devices: Sequence[str], scheduler: str | None) -> Iterator[Any]:
    with needs_extra("cluster"):
        import distributed

    with ExitStack() as stack:
        if scheduler:
            place = {"scheduler_file" if scheduler.endswith(".json") else "address": scheduler}
            try:
                client = distributed.Client(**place, set_as_default=False)
            except (OSError, ValueError) as error:
                raise InputError(
                    f"Cannot reach the scheduler {scheduler}: {first_line(error)}."
                ) from error
        else:
            threads = str(max(1, torch.get_num_threads() // len(devices)))
            with needs_extra("cluster"):
                import cryptography  # noqa: F401
            from lpaa.bench.grid.tls import Security

            # Whoever reaches a scheduler can run code as its user, so it takes keys of its own.
            cluster = distributed.LocalCluster(
                n_workers=len(devices), threads_per_worker=1, host="127.0.0.1", protocol="tls",
                security=Security.temporary(), dashboard_address=None, memory_limit=0,
                silence_logs=logging.CRITICAL,
                scheduler_kwargs={"dashboard_address": "127.0.0.1:0", "dashboard": False},
                env={"OMP_NUM_THREADS": threads, "MKL_NUM_THREADS": threads},
            )  # fmt: skip
            client = distributed.Client(stack.enter_context(cluster), set_as_default=False)
        yield stack.enter_context(client)


def run_stages(
    client: Any, stages: Sequence[Stage], devices: Sequence[str], advance: Callable[[int], None]
) -> None:
    import distributed

    visit, running = secrets.token_hex(8), distributed.as_completed(loop=client.loop)
    about: dict[Any, tuple[Unit, int | None]] = {}
    left = [len(stage.attacks) for stage in stages]

    def submit(units: Sequence[Unit], stage: int | None) -> None:
        for unit in units:
            future = client.submit(_run, unit, devices, visit, pure=False, priority=stage is None)
            about[future] = unit, stage
            running.add(future)

    for position, stage in enumerate(stages):
        submit(stage.attacks, position) if stage.attacks else submit(stage.scores(), None)
    for future in running:
        try:
            future.result()
        except distributed.KilledWorker as error:
            raise InputError(
                "One work unit killed several workers, perhaps for lack of memory. What is "
                "finished is kept: give the workers more, and run again."
            ) from error
        unit, done_for = about.pop(future)
        advance(unit.work)
        if done_for is not None:
            left[done_for] -= 1
            if not left[done_for]:
                submit(stages[done_for].scores(), None)


def _run(unit: Unit, devices: Sequence[str], visit: str) -> None:
    import distributed

    worker = distributed.get_worker()
    if not Path(unit.out, "grid.json").is_file():
        raise InputError(f"A worker cannot see {unit.out}. Put it and the data on a shared disk.")
    # A worker of ours is named by its number, which it keeps when it is restarted.
    device = devices[int(worker.name)] if devices else "auto"
    # A worker may have several threads, and one unit at a time fills its device.
    with _ONE_AT_A_TIME:
        unit(_workbench(device, visit))


@lru_cache(maxsize=1)
def _workbench(device: str, visit: str) -> Workbench:
    """A new visit loads anew, since a model's file may have changed in between."""
    return Workbench(resolve_device(device))
