"""Opens mutated files under a cap on memory and time: `python -m tests.tandem.tflite.fuzzing FOLDER FIRST COUNT`.

It prints how the files fared. Anything but Tandem's own errors ends it, and leaves the file in the folder.
"""

import faulthandler
import random
import resource
import sys
import warnings
from collections import Counter
from pathlib import Path

import tandem as td
from tandem.errors import TandemError
from tests.tandem.tflite.cases import CASES
from tests.tandem.tflite.files import Random, as_bytes, as_model

MORE_BYTES, SECONDS_EACH = 1 << 30, 20
WORDS = [0, 1, 2, 3, -1, -2, 255, 1 << 16, 1 << 24, 1 << 30, (1 << 31) - 1, -1 << 31, 0x7F800000, 0x7FC00000]


def mutated(content, chooser):
    content = bytearray(content)
    for _ in range(chooser.choice([1, 1, 2, 4])):
        place, kind = chooser.randrange(len(content) - 4), chooser.random()
        if kind < 0.4:
            content[place] = chooser.choice([chooser.randrange(256), content[place] ^ 1 << chooser.randrange(8)])
        else:
            word = chooser.choice(WORDS) if kind < 0.8 else chooser.randrange(-4, 24)
            content[place & -4 : (place & -4) + 4] = word.to_bytes(4, "little", signed=True)
    return content


def attempt(path):
    faulthandler.dump_traceback_later(SECONDS_EACH, exit=True)
    try:
        td.load(path, device="numpy")
    except TandemError as error:
        assert not isinstance(error, MemoryError), error
        return type(error).__name__
    return "opened"


def main(folder, first, count):
    originals = [as_bytes(as_model(*case.graphs(Random(case.dtype)))) for case in CASES.values()]
    (path := folder / "fuzzed.tflite").write_bytes(originals[0])
    outcomes = Counter([attempt(path)])
    limit = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + MORE_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    warnings.simplefilter("error", RuntimeWarning)
    for seed in range(first, first + count):
        chooser = random.Random(seed)
        path.write_bytes(mutated(chooser.choice(originals), chooser))
        outcomes[attempt(path)] += 1
    print(dict(outcomes))


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
