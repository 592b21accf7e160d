"""Schedules other than the default: those that a user gives, and those that tuning has found."""

import hashlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tandem.backends.cache import cache_directory
from tandem.backends.gpu.dialect import Candidate, Dialect
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.kernel import Kernel
from tandem.compiler.ir.symbolic import Size, Symbol, evaluate, positive_part, total, vmax
from tandem.compiler.ir.symint import unwrap
from tandem.compiler.ir.unbacked import upper_bound
from tandem.compiler.tile.builder import Builder, Schedule, require_multiples
from tandem.compiler.tile.ir import Buffer, Memory, Verbatim
from tandem.errors import ConfigError
from tandem.support.files import make_folder, write_atomically

_ELSEWHERE = 1 << 60


@dataclass(frozen=True)
class Handwritten:
    """A kernel's tile in the device's own language. It is handed `tile`, `thread`, `shared`, and `p0`, `p1`, ..."""

    body: str
    blocks: Size
    threads: int
    scratch: int = 0
    """Bytes at `shared`."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "blocks", unwrap(self.blocks))
        require_multiples(self, threads=1)
        if vmax(self.blocks) < 0 or self.scratch < 0:
            raise ConfigError(f"{self} has a negative count")

    def __repr__(self) -> str:
        return f"Handwritten(blocks={self.blocks}, threads={self.threads}, scratch={self.scratch})"

    def shared_bytes(self, kernel: Kernel) -> int:
        return self.scratch

    def tiles(self, kernel: Kernel) -> Size:
        return self.blocks

    def build(self, b: Builder) -> None:
        if self.scratch:
            b.buffers["scratch"] = Buffer(dtypes.uint8, Memory.SHARED, (self.scratch,))
        b.ops.append(Verbatim(self.body))


class ScheduleOverrides:
    """The autotuning cache of one device. Each file names a kernel's best schedule at the sizes that it won at."""

    def __init__(
        self, dialect: Dialect, device: str, given: Callable[[Kernel, Schedule], Schedule | None] | None = None
    ) -> None:
        self._dialect, self._given = dialect, given
        self._folder = cache_directory() / "tuned" / _digest(device)
        self.winners: dict[str, str] = {}
        with suppress(OSError):
            self.winners = {x.stem: x.read_text("utf-8", "replace") for x in sorted(self._folder.glob("*.txt"))}

    def __call__(self, kernel: Kernel, defaults: list[Candidate]) -> list[Candidate]:
        if self._given:
            usual = min(defaults, key=lambda candidate: vmax(upper_bound(candidate.cost))).schedule
            if (schedule := self._given(kernel, usual)) not in (None, usual):
                if not all(hasattr(schedule, name) for name in ("threads", "tiles", "shared_bytes", "build")):
                    raise ConfigError(f"`schedules` must give a schedule or None, and gave {schedule!r}")
                return [Candidate(schedule or usual)]
        return [*self._tuned(kernel), *defaults] if self.winners else defaults

    def _tuned(self, kernel: Kernel) -> list[Candidate]:
        name = _name(kernel)
        won = {key: text for key, text in self.winners.items() if key.partition("-")[0] == name}
        known = {repr(x): x for x in self._dialect.alternatives(kernel)} if won else {}
        result = []
        for key, text in won.items():
            pairs = zip(kernel.dims, map(int, key.split("-")[1:]), strict=True)
            distance = total(positive_part(dim - size) + positive_part(size - dim) for dim, size in pairs)
            if text in known:
                result.append(Candidate(known[text], _ELSEWHERE * distance - 1, tuned=True))
        return result

    def winner(self, kernel: Kernel, sizes: Mapping[Symbol, int]) -> str | None:
        return self.winners.get(self._path(kernel, sizes).stem)

    def remember(self, kernel: Kernel, sizes: Mapping[Symbol, int], winner: Schedule | None) -> None:
        """Saves the autotuner's winner for a kernel at these sizes. None means that the default won."""
        path = self._path(kernel, sizes)
        if winner is None:
            path.unlink(missing_ok=True)
        else:
            make_folder(self._folder)
            write_atomically(path, repr(winner).encode())

    def _path(self, kernel: Kernel, sizes: Mapping[Symbol, int]) -> Path:
        return self._folder / f"{'-'.join([_name(kernel), *(str(evaluate(x, sizes)) for x in kernel.dims)])}.txt"


def _name(kernel: Kernel) -> str:
    return _digest(repr((str(kernel), [(x.min, x.max) for x in kernel.dims])))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:20]
