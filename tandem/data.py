"""`DataLoader`, which batches a dataset and serves as a feeder."""

import itertools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from tandem import random
from tandem.compiler.ir.primitives import require
from tandem.compiler.ir.symbolic import Dim
from tandem.compiler.ir.symint import unwrap, wrap
from tandem.errors import InputError
from tandem.frontend.channels import Channels
from tandem.frontend.streams import END, Feeder, Prefetcher, as_arrays
from tandem.runtime.pytree import Path, flatten, name_of, unflatten
from tandem.runtime.runner import host_array
from tandem.support.transactions import Change, Transaction, check_readable, commit

__all__ = ["DataLoader", "TensorDataset", "default_collate"]


class TensorDataset:
    """A dataset whose sample i is row i of each array."""

    def __init__(self, *arrays: Any) -> None:
        self.tensors = tuple(host_array(x, "a dataset's tensor") for x in arrays)
        lengths = {x.shape[:1] for x in self.tensors}
        shapes = [list(x.shape) for x in self.tensors]
        require(
            len(lengths) == 1 and () not in lengths, f"a dataset's tensors need one length, not the shapes {shapes}"
        )

    def __len__(self) -> int:
        return len(self.tensors[0])

    def __getitem__(self, index: Any) -> tuple[Any, ...]:
        return tuple(x[index] for x in self.tensors)


def default_collate(samples: Sequence[Any]) -> Any:
    """Stacks the samples' arrays."""
    flat = [flatten(as_arrays(sample)) for sample in samples]
    for leaves, _ in flat:
        shapes = [{name_of(("sample", *path)): x.shape for path, x in own.items()} for own in (flat[0][0], leaves)]
        if shapes[0] != shapes[1]:
            raise InputError(f"samples differ in shape, {shapes[0]} and {shapes[1]}; pad them in a collate_fn")
    return unflatten(flat[0][1], [np.stack([leaves[path] for leaves, _ in flat]) for path in flat[0][0]])


class DataLoader(Feeder):
    """Serves a dataset in batches, to a Python loop or, as a feeder, to a compiled function.

    The dataset is anything with a length and items. The first axis of each array is the dimension `batch`, so a short
    last batch needs no new compilation; `dims` names other axes that vary, as for a feeder. With `repeat`, one epoch
    follows another and it never runs dry. An epoch's order depends only on the seed and the epoch's number.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int = 1,
        shuffle: bool = False,
        *,
        drop_last: bool = False,
        collate_fn: Callable[[list[Any]], Any] = default_collate,
        dims: Any = None,
        repeat: bool = False,
        prefetch: int = 2,
        seed: int | None = None,
    ) -> None:
        require(isinstance(batch_size, int) and batch_size > 0, f"batch_size must be positive, not {batch_size!r}")
        require(hasattr(dataset, "__len__"), "a dataset needs a length and items; td.Feeder takes any iterable")
        super().__init__((), dims, prefetch)
        self.dataset, self.batch_size, self.shuffle, self.drop_last = dataset, batch_size, shuffle, drop_last
        self.collate_fn, self.repeat = collate_fn, repeat
        self.seed = int(random.host_generator().integers(2**63)) if seed is None and shuffle else seed or 0
        self.batch = wrap(Dim("batch", min=batch_size if drop_last else 1, max=batch_size))
        self._served, self._resumed = 0, False
        self._end_pending = False
        """Whether a program has taken an epoch's last batch, and has not yet read the end of the epoch."""
        self._start: tuple[Callable[[], Channels | None], dict[str, int]] = lambda: None, {}
        """The latest run that read the loader, and the loader's state before that run."""

    def __len__(self) -> int:
        """Returns the number of batches in an epoch."""
        full, rest = divmod(len(self.dataset), self.batch_size)
        return full + 1 if rest and not self.drop_last else full

    @property
    def epoch(self) -> int:
        """The number of epochs that have been served in full."""
        return self._served // max(len(self), 1)

    def __iter__(self) -> Iterator[Any]:
        """Starts an epoch, or finishes the one in which a loaded state was saved.

        Each iterator has its own position.
        """
        reading, served = Prefetcher(self._items(), self._prefetch, self._token), self._served
        while (item := reading.next()) is not END:
            commit(self._moved_to(served := served + 1))
            yield item

    def _moved_to(self, served: int, *, resumed: bool = False, end_pending: bool = False) -> list[Change]:
        position = {"_served": served, "_resumed": resumed, "_end_pending": end_pending}
        return [
            *((self, name, value) for name, value in position.items()),
            (self, "_prefetcher", None),
            (self, "_ahead", []),
        ]

    def _rewinder(self, run: Channels) -> Callable[[], None]:
        self._start = weakref.ref(run), self.state_dict()
        resumed = self._resumed or self._prefetcher is not None or bool(self._ahead)
        return partial(commit, self._moved_to(self._served, resumed=resumed, end_pending=self._end_pending))

    def take(self) -> Any:
        if self._end_pending:
            commit(self._moved_to(self._served))
            return END
        if (item := super().take()) is not END:
            self._served, self._resumed = self._served + 1, False
            self._end_pending = not self.repeat and self._served % len(self) == 0
        return item

    def _upcoming(self, *, wait: bool) -> list[Any]:
        return [END] if self._end_pending else super()._upcoming(wait=wait)

    def _items(self) -> Iterator[Any]:
        """Returns an iterator of batches.

        It holds no reference to the loader, so dropping that ends the prefetching.
        """
        dataset, size, collate, seed, shuffle = self.dataset, self.batch_size, self.collate_fn, self.seed, self.shuffle
        whole_rows, length = type(dataset) is TensorDataset and collate is default_collate, len(self)
        if not self._resumed:
            self._served += -self._served % max(length, 1)

        def batches(epoch: int, first: int) -> Iterator[Any]:
            order = np.arange(len(dataset))
            if shuffle:
                np.random.default_rng([seed, epoch]).shuffle(order)
            for rows in (order[i * size : (i + 1) * size] for i in range(first, length)):
                yield dataset[rows] if whole_rows else collate([dataset[i] for i in rows.tolist()])

        later = itertools.count(self.epoch + 1) if self.repeat and length else ()
        rest = batches(self.epoch, self._served % max(length, 1))
        return itertools.chain(rest, (batch for epoch in later for batch in batches(epoch, 0)))

    def _axes(self, path: Path) -> Mapping[int, Dim]:
        short = not self.drop_last and len(self.dataset) % self.batch_size
        return {0: unwrap(self.batch), **super()._axes(path)} if short else super()._axes(path)

    def state_dict(self) -> dict[str, int]:
        """Returns the position. During a call that reads the loader it is that before the call, as for tensors."""
        check_readable([self._token])
        if (run := self._start[0]()) and not run.settled:
            return dict(self._start[1])
        return {"seed": self.seed, "served": self._served, "batches": len(self), "ending": self._end_pending}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if (batches := state.get("batches")) != len(self):
            raise InputError(f"cannot load a DataLoader's state: it has {batches} batches an epoch, not {len(self)}")
        position = self._moved_to(state["served"], resumed=True, end_pending=state["ending"])
        Transaction([self._token]).run(partial(commit, [(self, "seed", state["seed"]), *position]))
