"""DataLoader: batches from a dataset, as a feeder."""

import itertools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from tandem import random
from tandem.compiler.ir.primitives import require
from tandem.compiler.ir.symbolic import Dim
from tandem.errors import InputError
from tandem.frontend.channels import Channels
from tandem.frontend.streams import DRY, Feeder, Pass, as_arrays
from tandem.runtime.pytree import Path, flatten, name_of, unflatten
from tandem.runtime.runner import host_array
from tandem.support.transactions import Change, Transaction, check_readable, commit

__all__ = ["DataLoader", "TensorDataset", "default_collate"]


class TensorDataset:
    """Sample i is row i of each array."""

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
    """Iterate over it in Python, or call it or `td.for_each` it in a compiled function.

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
        self.batch = Dim("batch", min=batch_size if drop_last else 1, max=batch_size)
        self._served, self._resumed = 0, False
        self._owes_end = False
        """Whether a program has taken an epoch's last batch, and is yet to find that it was the last."""
        self._start: tuple[Callable[[], Channels | None], dict[str, int]] = lambda: None, {}
        """The latest run that read the loader, and the state in which that found it."""

    def __len__(self) -> int:
        """Batches in an epoch."""
        return (len(self.dataset) + (self.batch_size - 1) * (not self.drop_last)) // self.batch_size

    @property
    def epoch(self) -> int:
        """How many have been served whole."""
        return self._served // max(len(self), 1)

    def __iter__(self) -> Iterator[Any]:
        """Starts an epoch, or finishes the one that a loaded state was saved in. Each has its own position."""
        reading, served = Pass(self._items(), self._prefetch, self._token), self._served
        while (item := reading.next()) is not DRY:
            commit(self._moved_to(served := served + 1))
            yield item

    def _moved_to(self, served: int, *, resumed: bool = False, owes_end: bool = False) -> list[Change]:
        position = {"_served": served, "_resumed": resumed, "_owes_end": owes_end}
        return [*((self, name, value) for name, value in position.items()), (self, "_pass", None), (self, "_ahead", [])]

    def _bookmark(self, run: Channels) -> Callable[[], None]:
        self._start = weakref.ref(run), self.state_dict()
        resumed = self._resumed or self._pass is not None or bool(self._ahead)
        return partial(commit, self._moved_to(self._served, resumed=resumed, owes_end=self._owes_end))

    def take(self) -> Any:
        if self._owes_end:
            commit(self._moved_to(self._served))
            return DRY
        if (item := super().take()) is not DRY:
            self._served, self._resumed = self._served + 1, False
            self._owes_end = not self.repeat and self._served % len(self) == 0
        return item

    def _coming(self, *, wait: bool) -> list[Any]:
        return [DRY] if self._owes_end else super()._coming(wait=wait)

    def _items(self) -> Iterator[Any]:
        """Holds no reference to the loader, so that dropping that ends the thread."""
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
        return {0: self.batch, **super()._axes(path)} if short else super()._axes(path)

    def state_dict(self) -> dict[str, int]:
        """During a call that reads the loader, this is the state before that call, as it is for tensors."""
        check_readable([self._token])
        if (run := self._start[0]()) and not run.settled:
            return dict(self._start[1])
        return {"seed": self.seed, "served": self._served, "batches": len(self), "ending": self._owes_end}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if (batches := state.get("batches")) != len(self):
            raise InputError(f"cannot load a DataLoader's state: it has {batches} batches an epoch, not {len(self)}")
        position = self._moved_to(state["served"], resumed=True, owes_end=state["ending"])
        Transaction([self._token]).run(partial(commit, [(self, "seed", state["seed"]), *position]))
