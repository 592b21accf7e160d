"""Profiles of a call on a GPU or on the chip, each as a text table, an HTML page and a Perfetto trace."""

from dataclasses import dataclass

from tandem.profiles.chip import ChipProfile
from tandem.profiles.mesh import MeshProfile
from tandem.profiles.page import page
from tandem.profiles.parts import Part, length
from tandem.profiles.report import Report, report_paths
from tandem.profiles.table import table
from tandem.profiles.trace import trace

__all__ = ["ChipProfile", "MeshProfile", "Profile", "report_paths"]


@dataclass(frozen=True, repr=False)
class Profile(Report):
    """The profile of a call on a GPU."""

    title: str
    """The device, and how it ran the program."""
    parts: tuple[Part, ...]
    """The kernels or stages that ran, in the program's order."""

    @property
    def seconds(self) -> float:
        return length(self.parts)

    def page(self) -> str:
        return page(self.title, self.parts)

    def trace(self) -> str:
        return trace(self.title, self.parts)

    def __str__(self) -> str:
        return table(self.title, self.parts)

    def __repr__(self) -> str:
        return f"<Profile of {len(self.parts)} parts>"
