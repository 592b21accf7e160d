"""The sequencer, and the chip as a host sees it: start it, step or run it, and read its counters."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial

from tandem.isa.config import ChipConfig
from tandem.isa.encoding import MESSAGES, WORD_BYTES, Fault, Instruction, Opcode, Unit, decode
from tandem.isa.faults import ChipFault, CycleLimitError, DeadlockError, describe, position
from tandem.isa.host import Activity, Counters, HostMemory, Launch, Span, Trace
from tandem.isa.registers import counter_addresses
from tandem.sim import compute, timing
from tandem.sim.causes import Causes
from tandem.sim.dma import DmaEngines
from tandem.sim.event_driven import EventDrivenScoreboard
from tandem.sim.host_settings import undisturbed
from tandem.sim.links import Links, Stalled
from tandem.sim.scalar import SCALARS, Action
from tandem.sim.scratchpad import Scratchpad
from tandem.sim.state import State
from tandem.sim.timing import NEVER, Issue, Scoreboard

_BATCH = 8192
"""Progress is reported after this many instructions."""


class Machine(HostMemory):
    """One simulated `host.Chip`. Its scratchpad and instruction RAM persist between runs, as the hardware's do."""

    def __init__(self, config: ChipConfig) -> None:
        super().__init__()
        self.config = config
        self.scratchpad = Scratchpad(config)
        self.ram: list[Instruction | None] = [None] * config.instruction_words
        self.origins = [0] * config.instruction_words
        """This gives, for each word of `ram`, its index in the program."""
        self.breakpoints: Mapping[int, Callable[[], None]] = {}
        """Each callback is called just before the word with that index in the program runs."""
        self.observer: Callable[[Instruction | None, Issue], None] | None = None
        """This is called with each instruction that goes to a unit, and with None for the first fetch."""
        self.on_settle: Callable[[int], None] | None = None
        """This is called with a time just before `causes` forgets the cycles before it."""
        self.halted = True

    def start(self, launch: Launch, trace: Trace | None = None) -> None:
        """Begins a run: fetches as much of the program as fits, and goes to its first word."""
        board = EventDrivenScoreboard(self.config, launch.memory) if launch.memory else Scoreboard(self.config)
        state = self.state = State(self.config, self.memory, self.scratchpad, board)
        self._dma, self.causes, self._issues = DmaEngines(state), Causes(), list[Issue]()
        self.links, self._untraced = Links(state), deque[tuple[int, Issue]]()
        for register, number in launch.arguments.items():
            state.assign(register, number)
        self._actions: list[Action] = [self._compile_and_run] * len(self.ram)
        self._known: dict[int, Action] = {}
        self._latest: Issue | None = None
        self._last_breakpoint = 0
        self._executed, self._unit_activity = 0, Activity()
        self.halted, self.pc, self._trace, self._launch = False, 0, trace, launch
        self._fetch(None, launch.program, min(launch.length, len(self.ram)), 0)

    def run(
        self, launch: Launch, report: Callable[[int], None] = lambda _: None, trace: Trace | None = None
    ) -> Counters:
        self.start(launch, trace)
        while not self.halted:
            if not self.advance():
                unblock([self])
            report(self.matrix_cycles)
        return self.counters()

    def advance(self) -> bool:
        """Runs a batch of instructions, or fewer if one must wait for another chip. Returns whether any ran."""
        board, limit = self.state.scoreboard, self._launch.cycle_limit
        if limit is not None and board.now > limit:
            raise CycleLimitError(limit, CycleLimitError.FETCHING)
        before = board.now
        with undisturbed(), suppress(Stalled):
            if limit is None:
                self._run_freely()
            else:
                self._run_until(limit)
        if board.now > before:
            self._settle(board.drained if self.halted else board.now)
        if self.halted and limit is not None and board.drained > limit:
            raise CycleLimitError(limit, f"the run took {board.drained} cycles")
        return board.now > before

    @property
    def matrix_cycles(self) -> int:
        return self.state.scoreboard.busy(Unit.MATRIX)

    def _run_freely(self) -> None:
        """Runs a batch as `step` would, with less overhead for each instruction."""
        actions, pc, end = self._actions, self.pc, len(self.ram)
        try:
            for _ in range(_BATCH):
                self.pc = pc = (actions[pc] if 0 <= pc < end else _illegal)(pc)
                self._executed += 1
                if self.halted:
                    break
        except ChipFault as fault:
            self._blame(fault, pc)
            raise

    def _run_until(self, limit: int) -> None:
        for _ in range(_BATCH):
            pc, issue = self.pc, self.step()
            if (issue.retire if issue and issue.retire < NEVER else self.state.scoreboard.now) > limit:
                raise CycleLimitError(limit, position(issue.unit if issue else None, pc, self._text(pc)))
            if self.halted:
                break

    def _blame(self, fault: ChipFault, pc: int) -> None:
        fault.pc, fault.instruction, self.halted = pc, self._text(pc), True
        self._settle(self.state.scoreboard.drained)

    def counters(self) -> Counters:
        """Returns the counters as they will stand once everything that has been dispatched retires."""
        board = self.state.scoreboard
        cycles = board.drained
        self._settle(board.now)
        busy, blocked = list(map(board.busy, Unit)), [queue.blocked for queue in board.queues]
        idle = [cycles - a - b for a, b in zip(busy, blocked, strict=True)]
        *causes, held = self.causes.until([cycles])[0].tolist()
        figures = [cycles, *self.state.traffic.values(), *busy, *blocked, *idle, *causes, *self.links.moved, held]
        return dict(zip(counter_addresses(self.config), figures, strict=False))

    def activity(self) -> Activity:
        """Returns the activity of the run so far. A byte on the bus is one of SRAM too, and one on a link of DRAM."""
        units, bus = self._add_up_activity(), sum(self.state.traffic.values())
        return units._replace(
            scratchpad_bytes=units.scratchpad_bytes + bus,
            dram_bytes=bus + sum(self.links.moved),
            instructions=self._executed,
            link_bytes=self.links.moved[0],
        )

    def _add_up_activity(self) -> Activity:
        products = ([times * count for count in activity] for activity, times in self.state.tally.items())
        self._unit_activity = Activity(*map(sum, zip(self._unit_activity, *products, strict=True)))
        self.state.tally.clear()
        return self._unit_activity

    def scalars(self) -> list[int]:
        return list(self.state.registers)

    def step(self) -> Issue | None:
        """Executes one instruction. Returns its timing if it went to a unit."""
        pc, self._latest = self.pc, None
        try:
            self.pc = (self._actions[pc] if 0 <= pc < len(self.ram) else _illegal)(pc)
        except ChipFault as fault:
            self._blame(fault, pc)
            raise
        self._executed += 1
        return self._latest

    def _compile_and_run(self, pc: int) -> int:
        action = self._actions[pc] = self._action(self.ram[pc])
        return action(pc)

    def _action(self, x: Instruction | None) -> Action:
        if x is None:
            return _illegal
        if id(x) not in self._known:
            if feature := self.config.lacks(x):
                raise ChipFault(Fault.ILLEGAL, f"this chip has no {feature}")
            if scalar := SCALARS.get(x.opcode):
                self._known[id(x)] = scalar(self.state, x, timing.scalar_cycles(x, self.config))
            else:
                self._known[id(x)] = self._unit_action(x)
        return self._known[id(x)]

    def _at_breakpoint(self, callback: Callable[[], None], pc: int) -> int:
        if self._last_breakpoint != self.state.scoreboard.now:  # A stalled instruction is retried.
            self._last_breakpoint = self.state.scoreboard.now
            callback()
        return self._action(self.ram[pc])(pc)

    def _unit_action(self, x: Instruction) -> Action:
        waiting = {
            Opcode.HALT: self._halt,
            Opcode.PEEK: self._peek,
            Opcode.FETCH: self._overlay,
            Opcode.SYNC: self._sync,
        }
        if own := self.links.post if x.opcode in MESSAGES else waiting.get(x.opcode):
            return partial(own, x)
        run = compute.runner(self.state, x) if x.opcode in compute.JOBS else self._dma.runner(x)
        mailbox = self._launch.mailbox if x.opcode is Opcode.STORE else None

        def dispatch(pc: int) -> int:
            self._latest = self._record(x, run())
            if mailbox:  # The reference host answers a request at once: no cycles pass while it works.
                mailbox.attend(self)
            return pc + 1

        return dispatch

    def _peek(self, x: Instruction, pc: int) -> int:
        self._dma.catch_up(self.state.place(x.word))
        board = self.state.scoreboard
        board.now = self._await(x, compute.peek(self.state, x)) + 1 + board.sequencer.resume
        return pc + 1

    def _overlay(self, x: Instruction, pc: int) -> int:
        self._fetch(x, self.state.value(x.address), self.state.value(x.length), x.first)
        return int(x.resume)

    def _sync(self, x: Instruction, pc: int) -> int:
        self.links.sync(x.sends, x.receives)
        return pc + 1

    def _halt(self, x: Instruction, pc: int) -> int:
        self.links.halt()
        self.halted = True
        return pc + 1

    def _fetch(self, x: Instruction | None, address: int, length: int, first: int) -> None:
        if not 0 <= length <= len(self.ram) - first:
            raise ChipFault(Fault.ILLEGAL, f"{length} words from word {first} do not fit instruction RAM")
        data, issue = self._dma.fetch(address, length, first)
        words = (int.from_bytes(data[i : i + WORD_BYTES], "little") for i in range(0, len(data), WORD_BYTES))
        self.ram[first : first + length] = map(decode, words)
        origin = (address - self._launch.program) // WORD_BYTES
        self.origins[first : first + length] = origins = range(origin, origin + length)
        breakpoints = map(self.breakpoints.get, origins)
        self._actions[first : first + length] = (
            partial(self._at_breakpoint, m) if m else self._compile_and_run for m in breakpoints
        )
        board = self.state.scoreboard
        board.now = self._await(x, issue) + timing.JUMP_CYCLES + board.sequencer.resume

    def _await(self, x: Instruction | None, issue: Issue) -> int:
        """Records an instruction that the sequencer waits for, and returns when it retires."""
        return self.state.scoreboard.retirement(self._record(x, issue))

    def _record(self, x: Instruction | None, issue: Issue) -> Issue:
        self._issues.append(issue)
        if self._trace is not None:
            self._untraced.append((self.pc, issue))
            self._extend_trace()
        if self.observer:
            self.observer(x, issue)
        return issue

    def _extend_trace(self) -> None:
        while self._trace is not None and self._untraced and self._untraced[0][1].retire < NEVER:
            pc, issue = self._untraced.popleft()
            self._trace.setdefault(issue.unit, []).append(Span(pc, issue.start, issue.retire))

    def _settle(self, time: int) -> None:
        """Accounts for the cycles before this time, or before the first instruction whose times are not yet known."""
        board = self.state.scoreboard
        while board.next_burst < board.now:
            board.serve_burst()
        self._extend_trace()
        timed = next((i for i, issue in enumerate(self._issues) if issue.retire == NEVER), len(self._issues))
        if timed < len(self._issues):
            time = min(time, self._issues[timed].dispatch)
        self.causes.add(self._issues[:timed])
        self.causes.add_link_stalls(self.links.stalls)
        del self._issues[:timed]
        self.links.stalls.clear()
        if self.on_settle:
            self.on_settle(time)
        self.causes.settle(max(time, self.causes.settled))

    def _text(self, pc: int) -> str:
        return describe(self.ram[pc] if 0 <= pc < len(self.ram) else None)


def unblock(chips: Sequence[Machine]) -> None:
    """Lets time pass for chips that all wait for messages, since a message waits for its chip's earlier transfers.

    Memories are served in order of time, as no chip knows when another will let it go on.
    """
    while not sum(chip.links.match() for chip in chips):
        board = min((chip.state.scoreboard for chip in chips), key=lambda board: board.next_burst)
        if board.next_burst == NEVER:
            raise _deadlock(chips)
        board.serve_burst()


def _deadlock(chips: Sequence[Machine]) -> DeadlockError:
    waits = ((i, x.pc, describe(x.instruction)) for i, chip in enumerate(chips) for x in chip.links.waiting)
    return DeadlockError(waits, (i for i, chip in enumerate(chips) if chip.halted))


def _illegal(pc: int) -> int:
    raise ChipFault(Fault.ILLEGAL, "there is no instruction there")
