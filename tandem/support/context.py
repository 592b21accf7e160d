"""The tracing scope of the running code. The frontend sets it, and `SymInt` needs to know whether there is one."""

from contextvars import ContextVar
from typing import Any

active_scope: ContextVar[Any] = ContextVar("scope", default=None)
