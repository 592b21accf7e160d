"""The settings of the host's Python under which the simulator runs a batch of instructions."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from threadpoolctl import ThreadpoolController

_thread_pools = cache(ThreadpoolController)


@contextmanager
def undisturbed() -> Iterator[None]:
    """Puts off garbage collection, and keeps BLAS to one thread.

    A batch's many short-lived objects would set off full collections, which take longer than a small model's run.
    A tile is too small to gain from threads, which on a busy machine make its product several times slower.
    """
    collecting = gc.isenabled()
    gc.disable()
    try:
        with _thread_pools().limit(limits=1, user_api="blas"):
            yield
    finally:
        if collecting:
            gc.enable()
