"""What a language and a kind of device add to the shared GPU backend."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from importlib.resources import files

from tandem.backends.gpu.megakernel.machine import GpuModel
from tandem.backends.gpu.renderer import Renderer, TileFunction
from tandem.backends.protocol import Options
from tandem.compiler.ir.dtypes import DType
from tandem.compiler.ir.kernel import Kernel
from tandem.compiler.ir.symbolic import Size
from tandem.compiler.target import Target
from tandem.compiler.tile.builder import Schedule, build
from tandem.compiler.tile.ir import Program
from tandem.compiler.tile.passes import PORTABLE_PASSES, TilePass
from tandem.compiler.tile.verifier import verified


@dataclass(frozen=True)
class Candidate:
    """A schedule and its cost. Of a kernel's candidates, each call takes the cheapest at its sizes."""

    schedule: Schedule
    cost: Size = 0
    exact: bool = False
    """Whether it is the only one that is right for some sizes, and so must be kept whatever sampling says."""
    tuned: bool = False
    """Whether it is kept for the sizes that it won at, beside the defaults that sampling picks."""


class Dialect(ABC):
    """A language on one kind of device. Its repr is part of the cache key."""

    suffix: str
    renderer: type[Renderer]
    warp = 1
    """The threads that can exchange registers by shuffles."""
    most_pointers = 0
    """The most pointers that a horizontally fused launch takes. With 0, launches are not fused."""
    largest_buffer: int | None = None
    """The most bytes in one allocation, if the device has such a limit."""

    def under(self, options: Options) -> Dialect:
        """Returns the dialect as it is for one compilation."""
        return self

    @abstractmethod
    def target(self, precision: DType) -> Target:
        """Returns what the compiler must know of the device. It starts from `tile_target`."""

    @abstractmethod
    def candidates(self, kernel: Kernel) -> list[Candidate]: ...

    @abstractmethod
    def alternatives(self, kernel: Kernel) -> list[Schedule]:
        """Returns the schedules that the autotuner tries. Each is right at every size."""

    def tile_passes(self, schedule: Schedule) -> tuple[TilePass, ...]:
        return PORTABLE_PASSES

    def tile_program(self, kernel: Kernel, schedule: Schedule, in_shared: frozenset[int] = frozenset()) -> Program:
        """Builds a kernel's tile program, and runs the passes on it."""
        program = verified(build(kernel, schedule, self.warp, in_shared))
        for tile_pass in self.tile_passes(schedule):
            program = verified(tile_pass(program))
        return program

    @abstractmethod
    def prelude(self) -> str: ...

    @property
    @abstractmethod
    def machine(self) -> GpuModel:
        """What the scheduler of a megakernel knows of the device."""

    @abstractmethod
    def stage_schedule(self, kernel: Kernel, blocks: int, in_shared: frozenset[int]) -> Schedule:
        """Returns the schedule of a megakernel's stage. Its tiles take one warp each, or the whole of a block."""

    @abstractmethod
    def megakernel_prelude(self) -> str: ...

    def kernel_source(self, name: str, kernel: Kernel, schedule: Schedule, calls: int) -> tuple[str, TileFunction]:
        """Returns the source of a launch that makes so many calls of a kernel, and its tile function."""
        renderer = self.renderer(kernel, self.tile_program(kernel, schedule))
        function = renderer.function(name, schedule.tiles(kernel) if kernel.unbacked else None)
        return f"// {schedule}\n{function.source}\n{renderer.entry_point(name, schedule, function, calls)}", function


def tile_target(target: Target) -> Target:
    """Returns the target with what every device gains from the tile IR."""
    return replace(target, prologues=True, scans=True, grouped_matmuls=True, attention_trains=True)


def device_code(*names: str) -> str:
    return "\n".join(files("tandem.backends").joinpath(name).read_text(encoding="utf-8") for name in names)
