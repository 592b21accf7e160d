"""Infeed and outfeed: a running program takes data from Python through a `Feeder`, and hands it to a `Receiver`."""

import inspect
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any

import numpy as np

from tandem.backends.protocol import to_host
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.control import DEVICE_SCALAR, Infeed, Outfeed
from tandem.compiler.ir.dtypes import Array
from tandem.compiler.ir.primitives import TensorType, require
from tandem.compiler.ir.signature import Port, Signature
from tandem.compiler.ir.symbolic import Dim, Size, vmax
from tandem.errors import InputError, RunError, user_line
from tandem.frontend.channels import Channels, InfeedSource
from tandem.frontend.closed_trace import implicit_jit
from tandem.frontend.control_flow import repeat
from tandem.frontend.dependencies import ignore
from tandem.frontend.padding import Padding
from tandem.frontend.scope import open_scope
from tandem.frontend.tensor import Tensor, is_tracing
from tandem.functions import asarray
from tandem.functions.sizes import check, unbacked_size
from tandem.runtime import runner
from tandem.runtime.pytree import Path, flatten, is_number, is_tensor, map_tree, name_of, unflatten, unwrap_leaves
from tandem.support.transactions import Transaction, serving

__all__ = ["Feeder", "Receiver", "for_each"]

END = object()
"""The marker that follows the last item of an iteration."""
_EXHAUSTED = "the feeder has run dry; td.for_each loops until it does"
_SPENT = (
    "the feeder has run dry and its iterable is spent, as a generator is after one pass; "
    "give it a list, or an object whose __iter__ starts anew"
)


def _channel(end: Callable[..., Any]) -> int:
    if end not in (channels := open_scope().recording.channels):
        channels.append(end)
    return channels.index(end)


def as_arrays(item: Any) -> Any:
    """Converts an item's leaves to arrays. They are copies, since an iterator may fill one buffer again and again."""
    leaves, structure = flatten(item, is_number)
    arrays = [np.array(runner.host_array(x, f"a feeder's {name_of(('item', *at))}")) for at, x in leaves.items()]
    plain = (
        x.dtype == dtypes.float64 and not hasattr(leaf, "dtype")
        for x, leaf in zip(arrays, leaves.values(), strict=True)
    )
    return unflatten(
        structure, [x.astype(np.float32) if narrow else x for x, narrow in zip(arrays, plain, strict=True)]
    )


class _Buffer:
    """A bounded queue from one thread to another, which stays usable wherever an interrupt lands.

    A `queue.Queue` does not: Ctrl-C can leave its mutex locked. Here each side waits in a loop on the items themselves,
    and is woken through a `SimpleQueue`, which is written in C.
    """

    def __init__(self, depth: int) -> None:
        self.items: deque[Any] = deque()
        self.is_closed, self._depth = False, depth
        self._filled, self._emptied = SimpleQueue[None](), SimpleQueue[None]()

    def put(self, item: Any) -> None:
        while len(self.items) >= self._depth and not self.is_closed:
            self._emptied.get()
        self.items.append(item)
        _wake(self._filled)

    def get(self) -> Any:
        while not self.items:
            _wake(self._emptied)  # An interrupted `get` may have made room without saying so.
            self._filled.get()
        item = self.items.popleft()
        _wake(self._emptied)
        return item

    def close(self) -> None:
        self.is_closed = True
        _wake(self._emptied)


def _wake(signals: SimpleQueue[None]) -> None:
    if signals.empty():
        signals.put(None)


class Prefetcher:
    """Reads an iterator ahead, on a thread of its own, for as long as this object lives."""

    def __init__(self, items: Iterator[Any], depth: int, token: object) -> None:
        self._buffer, self.failed = _Buffer(depth), False
        arguments = items, self._buffer, serving.get() | {token}
        threading.Thread(target=self._prefetch, args=arguments, daemon=True).start()
        weakref.finalize(self, self._buffer.close)

    @staticmethod
    def _prefetch(items: Iterator[Any], buffer: _Buffer, served: frozenset[object]) -> None:
        serving.set(served)
        try:
            for item in items:
                buffer.put(as_arrays(item))
                if buffer.is_closed:
                    return
            buffer.put(END)
        except BaseException as error:
            buffer.put(error)

    def ready(self) -> list[Any]:
        """Returns the items that have been read ahead, without taking them."""
        return list(self._buffer.items)

    def next(self) -> Any:
        """Returns the next item or END, or raises what the iterator raised."""
        if isinstance(item := self._buffer.get(), BaseException):
            self.failed = True
            raise item
        return item


class Feeder:
    """An infeed: each call, in a compiled function or outside, gives the next item of an iterable as tensors.

    Items are arrays, or tuples and dicts of them, with the types and shapes of the first. `dims` names the axes that
    vary: one `{axis: Dim}` for every array, or one for each, nested as the items are. Up to `prefetch` items are read
    ahead, and wait for the next call. Once the iterable has run dry, the next read starts it again, which
    is an error if it is spent, as a generator is.
    """

    def __init__(self, iterable: Iterable[Any], dims: Any = None, prefetch: int = 2) -> None:
        require(prefetch >= 1, f"prefetch must be at least 1, not {prefetch}")
        require(not inspect.isroutine(iterable), "a feeder takes an iterable, so call the function that makes one")
        self._iterable, self._dims, self._prefetch = iterable, unwrap_leaves(dims or {}), prefetch
        ignore(iterable)
        self._token = object()
        self._prefetcher: Prefetcher | None = None
        self._ahead: list[Any] = []
        self._first: Any = END
        self._known: tuple[Signature, list[Path], Any] | None = None

    def take(self) -> Any:
        """Returns the next item as arrays, or END."""
        self._peek()
        return self._ahead.pop()

    def _peek(self) -> Any:
        if not self._ahead:
            fresh = self._prefetcher is None or self._prefetcher.failed
            if self._prefetcher is None or fresh:
                self._prefetcher = Prefetcher(self._items(), self._prefetch, self._token)
            item = self._prefetcher.next()
            if item is END:
                self._prefetcher = None
                if fresh and self._first is not END and not isinstance(self._iterable, Sized):
                    raise RunError(_SPENT + user_line())
            self._ahead = [item]
            self._first = self._ahead[0] if self._first is END else self._first
        return self._ahead[0]

    def _upcoming(self, *, wait: bool) -> list[Any]:
        """Returns what the next calls of `take` will give or raise, as far as that has been prefetched."""
        if wait:
            self._peek()
        return [*self._ahead, *(self._prefetcher.ready() if self._prefetcher else ())]

    def _rewinder(self, run: Channels) -> Callable[[], None]:
        """Returns the function that undoes a run's reads. Here it does nothing, since an iterator cannot go back."""
        return lambda: None

    def _items(self) -> Iterator[Any]:
        return iter(self._iterable)

    @property
    def _layout(self) -> tuple[Signature, list[Path], Any]:
        self._known = self._known or self._lay_out()  # Before Python 3.12, all cached properties share one lock.
        return self._known

    def _lay_out(self) -> tuple[Signature, list[Path], Any]:
        first = self._peek() if self._first is END else self._first
        require(first is not END, "the feeder's iterable is empty, so its shapes are unknown")
        leaves, structure = flatten(first)
        ports = []
        for path, array in leaves.items():
            axes = self._axes(path)
            known = all(-array.ndim <= axis < array.ndim for axis in axes)
            require(known, f"a feeder's item has shape {list(array.shape)}, but dims names its axes {list(axes)}")
            shape = (axes.get(axis, axes.get(axis - array.ndim, size)) for axis, size in enumerate(array.shape))
            ports.append(Port(name_of(("item", *path)), array.dtype, tuple(shape)))
        dims = dict.fromkeys(size for port in ports for size in port.shape if isinstance(size, Dim))
        return Signature(tuple(dims), tuple(ports), ()), list(leaves), structure

    def _axes(self, path: Path) -> Mapping[int, Dim]:
        axes: Any = self._dims
        for key in path:
            if not (isinstance(axes, Mapping) and all(isinstance(dim, Dim) for dim in axes.values())):
                axes = (axes if isinstance(axes, Mapping) else dict(enumerate(axes))).get(key) or {}
        valid = isinstance(axes, Mapping) and all(isinstance(dim, Dim) for dim in axes.values())
        require(valid, "a feeder's dims must map axes to td.Dim, as in {0: td.Dim('batch', max=64)}")
        return dict(axes)

    def _infeed_arrays(self, item: Any) -> list[Array]:
        """Returns what the device gets: whether there is an item, its sizes, and its padded arrays."""
        signature, paths, _ = self._layout
        buffers = [np.zeros(tuple(map(vmax, port.shape)), port.dtype) for port in signature.inputs]
        scalars = [0] * (1 + len(signature.dims))
        if item is not END:
            if (leaves := flatten(item)[0]).keys() != set(paths):
                raise InputError(
                    f"a feeder's item is not nested as its first was: {[x.name for x in signature.inputs]}"
                )
            try:
                sizes = signature.bind([leaves[path].shape for path in paths])
            except InputError as error:
                error.add_note("A feeder's items have the shapes of its first, except along the axes in its dims.")
                raise
            for buffer, path, port in zip(buffers, paths, signature.inputs, strict=True):
                buffer[tuple(map(slice, leaves[path].shape))] = to_host(runner.fit(leaves[path], port))
            scalars = [1, *(sizes[dim] for dim in signature.dims)]
        return [*(np.array(scalar, np.int32) for scalar in scalars), *buffers]

    def read(self) -> list[Tensor]:
        """Adds an infeed to the trace, and returns the tensors of `_infeed_arrays`."""
        signature = self._layout[0]
        buffers = (TensorType(port.dtype, tuple(map(vmax, port.shape))) for port in signature.inputs)
        feed = Infeed(_channel(_FeederSource(self)), (*[DEVICE_SCALAR] * (1 + len(signature.dims)), *buffers))
        return list(map(Tensor, open_scope().perform(feed)))

    def item(self, raw: Sequence[Tensor]) -> Any:
        """Rebuilds the item from the tensors that `read` gave, without the first."""
        signature, _, structure = self._layout
        scalars = zip(signature.dims, raw, strict=False)
        sizes: dict[Size, Size] = {dim: unbacked_size(scalar, dim.max, dim.min) for dim, scalar in scalars}
        buffers = zip(raw[len(sizes) :], signature.inputs, strict=True)
        return unflatten(structure, [x[tuple(slice(sizes.get(n)) for n in port.shape)] for x, port in buffers])

    def __call__(self) -> Any:
        if is_tracing():
            present, *raw = self.read()
            check(present == 0, _EXHAUSTED)
            return self.item(raw)
        if (item := Transaction([self._token]).run(self.take)) is END:
            raise RunError(_EXHAUSTED + user_line())
        return map_tree(lambda path, leaf: asarray(leaf) if is_tensor(leaf) else leaf, item)


@dataclass(frozen=True)
class _FeederSource(InfeedSource):
    feeder: Feeder

    @property
    def token(self) -> object:
        return self.feeder._token

    def rewinder(self, run: Channels) -> Callable[[], None]:
        return self.feeder._rewinder(run)

    def __call__(self) -> list[Array]:
        return self.feeder._infeed_arrays(self.feeder.take())

    def peek(self, ahead: int, wait: bool) -> list[Array] | None:
        """Returns a prefetched item. One that does not fit is an error only once the program waits for it."""
        if "_upcoming" not in next(vars(kind) for kind in type(self.feeder).__mro__ if "take" in vars(kind)):
            return None  # What a subclass's own `take` will give cannot be known.
        coming = self.feeder._upcoming(wait=wait)
        if ahead >= len(coming) or isinstance(coming[ahead], BaseException):
            return None
        try:
            return self.feeder._infeed_arrays(coming[ahead])
        except InputError:
            if not wait:
                return None
            self.feeder.take()
            raise

    def skip(self) -> None:
        self.feeder.take()


@implicit_jit
def for_each(feeder: Feeder, body: Callable[[Any, Any], Any], state: Any = None) -> Any:
    """Runs `state = body(item, state)` for each item, until the feeder runs dry."""
    require(isinstance(feeder, Feeder), f"for_each takes a td.Feeder or a DataLoader, not a {type(feeder).__name__}")

    def step(raw: Sequence[Tensor], state: Any) -> tuple[Sequence[Tensor], Any]:
        state = body(feeder.item(raw[1:]), state)
        return feeder.read(), state

    return repeat(feeder.read(), step, state, None, counted=False)[1]


class Receiver:
    """An outfeed: calling it with tensors calls `callback` with their arrays, in order, on another thread."""

    def __init__(self, callback: Callable[..., Any]) -> None:
        ignore(callback)
        self._callback = callback

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        leaves, structure = flatten((args, kwargs))
        tensors = list(map(asarray, leaves.values()))

        def deliver(arrays: Sequence[Array]) -> None:
            args, kwargs = unflatten(structure, arrays)
            self._callback(*args, **kwargs)

        if is_tracing():
            padding = Padding([x.node for x in tensors])
            open_scope().perform(Outfeed(_channel(lambda arrays: deliver(padding.trimmed(arrays)))), *padding.nodes)
        else:
            deliver([x.numpy() for x in tensors])
