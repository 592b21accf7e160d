"""Unmodified models through `torch.compile` and `td.load`, in inference and training. It needs a GPU, and timm.

`python -m benchmarks.suite [MODEL...]`. Speed is the peer's wall-clock time over Tandem's. Caches start empty.
"""

import argparse
import json
from dataclasses import asdict
from itertools import product
from pathlib import Path
from statistics import geometric_mean

from benchmarks.common import Results
from benchmarks.suite.architectures import ARCHITECTURES, HELD_OUT, TUNED
from benchmarks.suite.cases import OURS, PEERS, Case, Contest
from benchmarks.suite.workers import measurements

MEAN_SPEEDS = {("torch.compile", False): 1.25, ("td.load", False): 1.5, ("torch.compile", True): 1.1}
LEAST_SPEED, MOST_MEMORY, MOST_COMPILE_TIME = 0.8, 1.1, 0.5


def speed(found, contender):
    """It is 0 if the contender failed, or if its error is over 2% and over twice eager PyTorch's."""
    if contender not in found or not found[contender].error <= max(2e-2, 2 * found["eager"].error):
        return 0.0
    return min(found[x].seconds for x in PEERS if x in found) / found[contender].seconds


def line(case, found):
    times = ", ".join(f"{name} {1e3 * x.seconds:.2f}" for name, x in found.items())
    speeds = " ".join(f"{speed(found, x):5.2f}" for x in OURS if x in found)
    return f"  {case!s:<38}{speeds:<12}  ms: {times}"


def summarize(results, title, table):
    for (contender, trains), target in MEAN_SPEEDS.items():
        if speeds := {case: speed(found, contender) for case, found in table.items() if case.trains == trains}:
            what, worst = f"{title}, {'training' if trains else contender}", min(speeds, key=speeds.get)
            if working := [x for x in speeds.values() if x]:
                detail = f"of the {len(working)} that work, in {len(speeds)}"
                results.add(f"{what}, mean speed", geometric_mean(working), ".2f", at_least=target, detail=detail)
            results.add(f"{what}, least speed", speeds[worst], ".2f", at_least=LEAST_SPEED, detail=str(worst))
    pairs = {case: (x["torch.compile"], x["inductor"]) for case, x in table.items() if {OURS[0], "inductor"} <= set(x)}
    for field, what, target in (
        ("peak_bytes", "memory", MOST_MEMORY),
        ("compile_seconds", "compiling", MOST_COMPILE_TIME),
    ):
        if ratios := {case: getattr(ours, field) / getattr(theirs, field) for case, (ours, theirs) in pairs.items()}:
            worst = max(ratios, key=ratios.get)
            detail = f"at worst {ratios[worst]:.2f}: {worst}"
            mean = geometric_mean(ratios.values())
            results.add(f"{title}, {what} over Inductor's", mean, ".2f", at_most=target, detail=detail)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=TUNED, help=f"of {', '.join(TUNED)}")
    parser.add_argument("--held-out", action="store_true", help=f"also run {', '.join(HELD_OUT)}")
    parser.add_argument("--batch", choices=("small", "large"))
    parser.add_argument("--only", choices=("inference", "training"))
    parser.add_argument("--without", nargs="+", choices=("inductor", *OURS), default=(), help="skip, and do not judge")
    parser.add_argument("--jobs", type=int, default=1, help="compile so many cases at once")
    parser.add_argument("--json", type=Path, help="write all measurements, with a profile of the kernels, to this file")
    options = parser.parse_args()
    if unknown := set(options.models) - ARCHITECTURES.keys():
        parser.error(f"there is no model {min(unknown)!r}")
    names = [*options.models, *(HELD_OUT if options.held_out else ())]
    modes = [x == "training" for x in ("training", "inference") if options.only in (None, x)]
    sizes = [i for i, x in enumerate(("small", "large")) if options.batch in (None, x)]
    cases = [Case(name, ARCHITECTURES[name].batches[i], trains) for name, trains, i in product(names, modes, sizes)]
    entrants = [x for x in ("eager", *OURS, "inductor") if x not in options.without]
    entries = [(case, [x for x in entrants if x in PEERS or (x, case.trains) in MEAN_SPEEDS]) for case in cases]

    results, table = Results("Speed through torch.compile and td.load"), {}
    for case, found in measurements(Contest, entries, jobs=options.jobs, profiles=bool(options.json)):
        table[case] = found
        print(line(case, found), flush=True)
        if options.json:
            rows = {str(case): {name: asdict(x) for name, x in found.items()} for case, found in table.items()}
            options.json.write_text(json.dumps(rows))
    if options.without:
        return  # The targets are for all contenders.
    for title, group in (("tuned", TUNED), ("held out", HELD_OUT)):
        summarize(results, title, {case: found for case, found in table.items() if case.name in group})
    results.exit()


if __name__ == "__main__":
    main()
