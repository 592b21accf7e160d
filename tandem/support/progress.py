"""Progress bars for long work. The library is silent unless its caller is inside `shown()`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_shown = ContextVar("shown", default=False)


@contextmanager
def shown(visible: bool = True) -> Iterator[None]:
    token = _shown.set(visible)
    try:
        yield
    finally:
        _shown.reset(token)


@contextmanager
def task(description: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """Yields a function that takes the amount done so far. Without a total, the bar only pulses."""
    if not _shown.get():
        yield lambda done: None
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress, TimeElapsedColumn

    console = Console(stderr=True)
    columns = (*Progress.get_default_columns()[:-1], TimeElapsedColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bars:
        bar = bars.add_task(escape(description), total=total)
        yield lambda done: bars.update(bar, completed=done)
