"""The base class of profiles, which saves one as an HTML page and a Perfetto trace."""

import os
from abc import ABC, abstractmethod
from pathlib import Path

from tandem.support.files import check_destinations, write_atomically


class Report(ABC):
    @abstractmethod
    def page(self) -> str: ...

    @abstractmethod
    def trace(self) -> str: ...

    def save(self, path: str | os.PathLike[str]) -> tuple[Path, Path]:
        """Writes a self-contained page, and beside it a trace for Perfetto. It returns the two paths."""
        check_destinations(paths := report_paths(Path(path)), ())
        for target, write in zip(paths, (self.page, self.trace), strict=True):
            write_atomically(target, write().encode())
        return paths


def report_paths(path: Path) -> tuple[Path, Path]:
    return path, path.parent / f"{path.stem}.trace.json"
