"""Runs cases in processes of their own. They compile side by side, and all others pause while one is timed."""

import multiprocessing
import os
import signal
import tempfile
import time
import traceback
from multiprocessing.connection import wait

_CONTEXT = multiprocessing.get_context("spawn")


def _work(contest_of, case, contenders, profiles, connection, paused):
    os.setsid()  # Compilers start processes too, which must pause with this one.
    with tempfile.TemporaryDirectory() as folder:
        for cache in ("TANDEM_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
            os.environ[cache] = folder
        contest = contest_of(case, lambda: time.perf_counter() - paused.value)
        for contender in contenders:
            try:
                contest.prepare(contender)
            except Exception:
                print(f"{case}: {contender} failed\n{traceback.format_exc()[-1500:]}", flush=True)
        connection.send(None)
        connection.recv()
        connection.send(contest.measure(profiles=profiles))


def measurements(contest_of, entries, *, jobs, profiles=False):
    """Takes cases with their contenders, and yields each case with the measurements of those that did not fail."""
    waiting, running, paused = list(entries), {}, _CONTEXT.Value("d", lock=False)

    def signal_all(number):
        for _, process in running.values():
            if process.is_alive() and os.getpgid(process.pid) == process.pid:
                os.killpg(process.pid, number)

    try:
        while waiting or running:
            while waiting and len(running) < jobs:
                (case, contenders), (ours, theirs) = waiting.pop(0), _CONTEXT.Pipe()
                process = _CONTEXT.Process(target=_work, args=(contest_of, case, contenders, profiles, theirs, paused))
                process.start()
                theirs.close()
                running[ours] = case, process
            ready = wait(running)[0]
            (case, _), start = running.pop(ready), time.perf_counter()
            signal_all(signal.SIGSTOP)
            try:
                ready.send(ready.recv())
                found = ready.recv()
            except EOFError:
                found = {}
            paused.value += time.perf_counter() - start
            signal_all(signal.SIGCONT)
            yield case, found
    finally:
        signal_all(signal.SIGKILL)
