"""What every profile can be saved as."""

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
        """Writes a page that needs no other file, and beside it a trace for Perfetto. Gives the two paths."""
        check_destinations(paths := report_paths(Path(path)), ())
        for target, write in zip(paths, (self.page, self.trace), strict=True):
            write_atomically(target, write().encode())
        return paths


def report_paths(path: Path) -> tuple[Path, Path]:
    return path, path.parent / f"{path.stem}.trace.json"
