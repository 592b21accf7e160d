"""Where the time of a call went, as a table, a page and a trace."""

import os
from dataclasses import dataclass
from pathlib import Path

from tandem.files import check_destinations, write_atomically
from tandem.profiles.page import page
from tandem.profiles.parts import Part, length
from tandem.profiles.table import table
from tandem.profiles.trace import trace


@dataclass(frozen=True, repr=False)
class Profile:
    title: str
    """The device, and how it ran the program."""
    parts: tuple[Part, ...]
    """Those that ran, in the program's order."""

    @property
    def seconds(self) -> float:
        return length(self.parts)

    def save(self, path: str | os.PathLike[str]) -> tuple[Path, Path]:
        """Writes a page that needs no other file, and beside it a trace for Perfetto. Gives the two paths."""
        check_destinations(paths := report_paths(Path(path)), ())
        for target, write in zip(paths, (page, trace), strict=True):
            write_atomically(target, write(self.title, self.parts).encode())
        return paths

    def __str__(self) -> str:
        return table(self.title, self.parts)

    def __repr__(self) -> str:
        return f"<Profile of {len(self.parts)} parts>"


def report_paths(path: Path) -> tuple[Path, Path]:
    return path, path.parent / f"{path.stem}.trace.json"
