"""A finalizer runs when it is dropped, and runs no Python code that could swallow an interrupt."""

import sys

from tandem.support.finalizer import Finalizer


def test_it_runs_once_when_the_last_reference_goes_and_enters_no_python_frame():
    items, events = [1, 2], []
    references = [Finalizer(items.pop)] * 2
    references.pop()
    assert items == [1, 2]
    sys.setprofile(lambda frame, event, argument: events.append(event))
    references.pop()
    sys.setprofile(None)
    assert items == [1]
    assert "call" not in events
