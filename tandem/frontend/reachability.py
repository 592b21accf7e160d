"""Finds the Python values that a function can read, and makes a guard for each.

The walk starts at the function's globals, closure and arguments, and follows the access paths in its bytecode, into the
functions and methods that those lead to. A value at the end of a path *escapes*, as in escape analysis: anything may be
done with it. An escaped container or array is guarded whole. Of another escaped object, the guarded attributes are
those that the code reads from values which the walk cannot identify, such as local variables.
"""

from __future__ import annotations

import array
import contextvars
import gc
import os
import sys
import sysconfig
import threading
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Hashable, Mapping, MappingView
from functools import cache, cached_property, partial
from operator import getitem
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FrameType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    NoneType,
)
from typing import Any, Literal

import numpy as np

from tandem.frontend.tensor import Tensor
from tandem.runtime.bytecode import PASSED, AccessPath, Item, Slice, summarize
from tandem.runtime.guards import MISSING, ArrayGuard, Guard, attempt, same
from tandem.runtime.runner import host_array

_IMMUTABLE = (NoneType, bool, int, float, complex, str, bytes, range, object)
_CONTAINERS = (list, dict, set, deque)
_WRITERS = ("append", "appendleft", "extend", "add", "__setitem__")
"""The methods of a container that read nothing from it."""
_BOOKKEEPING = frozenset(
    f"__{name}__" for name in ("init", "post_init", "new", "del", "repr", "str", "eq", "hash", "getstate", "setstate")
)
"""The special methods that do not affect a trace. An object's other ones may be called without being named."""


class SelfReporting:
    """An object that reports which of its attributes a trace reads, so the walk need not guess."""


class Walk:
    """Collects guards.

    A function or an object whose id is in `ignored` is not entered where it is passed to a receiver or a feeder. The
    accesses that lead to one of `sinks` are left out.
    """

    def __init__(self, ignored: Collection[int] = (), sinks: Collection[str] = ()) -> None:
        self.guards: dict[Hashable, Guard] = {}
        """The guards, by the id of the holder and then a variable's or attribute's name, an `Item`, or None for
        contents.
        """
        self.containers: dict[Hashable, Any] = {}
        """The container that each guard of contents, of a length or of an item is for."""
        self.stores: set[str] = set()
        """The names that the code assigns to."""
        self.functions: set[str] = set()
        """The names of the user's functions that were entered."""
        self._ignored, self._sinks, self._reflects = ignored, sinks, False
        self._seen: dict[Hashable, object] = {}
        self._todo: list[tuple[Any, AccessPath, str]] = []
        self._escaped: list[tuple[Any, str]] = []
        self._unrooted: dict[str, set[AccessPath]] = defaultdict(set)

    def visit(self, value: Any, label: str) -> None:
        """Guards all that can be read through a value."""
        self._todo.append((value, (), label))
        self._drain()

    def visit_call(self, function: Any, arguments: Mapping[str, Any]) -> None:
        """Guards all that a function can read, given the values of some of its parameters."""
        if type(function) is FunctionType and not hasattr(function, "__wrapped__") and _is_users(function):
            parameters = function.__code__.co_varnames
            self._function(function, {name: x for name, x in arguments.items() if name in parameters})
            self._todo += [(x, (), name) for name, x in arguments.items() if name not in parameters]
        else:
            self._todo += [(function, (), "the function"), *((x, (), name) for name, x in arguments.items())]
        self._drain()

    def visit_attribute(self, owner: Any, name: str, reader: CodeType | None) -> None:
        """Guards an attribute that was read by this code of the user's, or by a library."""
        label = (owner if isinstance(owner, type) else type(owner)).__name__
        accesses = summarize(reader).accesses if reader and not summarize(reader).reflects else ()
        reads = [(x.path[i:], x.sink) for x in accesses for i, step in enumerate(x.path) if step == name]
        if name != "__dict__":
            for path, sink in reads or [((name,), None)]:
                if sink not in self._sinks:
                    self._attribute(owner, path, label)
        elif reader or not self._sinks:  # Tandem looks there for tensors and modules, and has no use for a count.
            self._guard_all_attributes(owner, label)
        self._drain()

    def guard(self, key: Hashable, label: str, read: Callable[[], Any]) -> Any:
        """Guards what a reader gives, and returns that."""
        if key not in self.guards:
            self.guards[key] = Guard(label, read, attempt(read))
        return self.guards[key].value

    def _drain(self) -> None:
        while self._todo:
            value, path, label = self._todo.pop()
            if type(value) in _IMMUTABLE or not self._is_new(value, path):
                continue
            if path == (PASSED,):
                if id(ignore_key(value)) not in self._ignored:
                    self._todo.append((value, (), label))
            elif not path:
                self._escape(value, label)
            elif isinstance(path[0], Item):
                self._item(value, path[0], path[1:], label)
            elif _is_a(value, SelfReporting):
                self._give_up(value, path[1:], label)
            else:
                self._attribute(value, path, label)

    def _is_new(self, value: object, how: Hashable) -> bool:
        if (id(value), how) in self._seen:
            return False
        self._seen[id(value), how] = value  # This keeps its id from being used again.
        return True

    def _give_up(self, value: Any, rest: AccessPath, label: str) -> None:
        """Gives up following a path exactly: the value escapes, and the rest of the path may start anywhere."""
        self._todo.append((value, (), label))
        self._unroot(rest)

    def _unroot(self, path: AccessPath) -> None:
        for i, name in enumerate(path):
            if isinstance(name, str) and path[i:] not in self._unrooted[name]:
                self._unrooted[name].add(path[i:])
                self._todo += [(x, path[i:], label) for x, label in self._escaped if _has_plainly(x, name)]

    def _item(self, container: Any, item: Item, rest: AccessPath, label: str) -> None:
        if type(container) in (list, tuple) and isinstance(item.key, Slice):
            key = slice(*item.key.bounds)
            self._give_up(self.guard((id(container), item), label, lambda: tuple(container[key])), rest, label)
            return
        if type(container) in (dict, OrderedDict, defaultdict) and not isinstance(item.key, Slice):
            read = partial(container.get, item.key, MISSING)
        elif type(container) in (list, tuple) and type(item.key) is int:
            read = partial(getitem, container, item.key)
        else:
            self._give_up(container, rest, label)
            return
        label, self.containers[id(container), item] = f"{label}[{item.key!r}]", container
        self._todo.append((self.guard((id(container), item), label, read), rest, label))

    def _attribute(self, owner: Any, path: AccessPath, label: str) -> None:
        """Follows Python's lookup of an attribute, and runs none of the user's code."""
        name, rest, named = str(path[0]), path[1:], f"{label}.{path[0]}"
        is_class, own = _is_a(owner, type), _own(owner)
        definitions = self._definitions(owner if is_class else type(owner), name)
        first = definitions[0] if definitions else MISSING
        if own is not None and not hasattr(type(first), "__set__"):
            if not _is_a(owner, SelfReporting | ModuleType):
                self.guard((id(owner), "__dict__"), label, partial(object.__getattribute__, owner, "__dict__"))
            if (value := self.guard((id(own), name), named, partial(own.get, name, MISSING))) is not MISSING:
                self._todo.append((value, rest, named))
                return
        if first is not MISSING and not hasattr(type(first), "__get__"):
            self._todo.append((first, rest, named))
        elif _is_a(owner, Tensor) or (
            _is_a(owner, _CONTAINERS) and name in _WRITERS and type(first) is not FunctionType
        ):
            return
        elif name == "__len__" and not (type(first) is FunctionType and _is_users(first)):
            self.containers[id(owner), Item(len)] = owner
            self.guard((id(owner), Item(len)), f"len({label})", partial(len, owner))
        elif functions := [x for x in map(_function_of, definitions) if x]:  # `super()` may call any of them.
            for function in functions:
                if rest == (PASSED,) and id(function.__code__) in self._ignored:
                    continue
                if _is_a(first, classmethod):
                    self._method(function, owner if is_class else type(owner), label)
                elif is_class or _is_a(first, staticmethod):
                    self._todo.append((function, (), named))
                else:
                    self._method(function, owner, label)
            self._unroot(rest)
        elif name != "__setattr__":
            self._computed_attribute(owner, first, path, label)

    def _definitions(self, kind: type, name: str) -> list[Any]:
        """Returns what the classes in a type's MRO have under a name, and guards that for the user's classes."""
        for base in filter(_is_users, kind.__mro__):
            self.guard((id(base), name), f"{base.__name__}.{name}", partial(vars(base).get, name, MISSING))
        return [vars(base)[name] for base in kind.__mro__ if name in vars(base)]

    def _computed_attribute(self, owner: Any, descriptor: Any, path: AccessPath, label: str) -> None:
        """Guards a slot, a library's property or its `__getattr__` by reading it, if that gives one value each time."""
        name, read = str(path[0]), partial(getattr, owner, str(path[0]))
        fallbacks = (_function_of(vars(base).get("__getattr__")) for base in type(owner).__mro__)
        opaque = callable(descriptor) or _is_a(owner, SelfReporting) or (descriptor is MISSING and any(fallbacks))
        if type(descriptor) is MemberDescriptorType and not _is_a(owner, type):
            read, opaque = partial(descriptor.__get__, owner), False
        if not opaque and same(attempt(read), attempt(read)):
            self._todo.append((self.guard((id(owner), name), f"{label}.{name}", read), path[1:], f"{label}.{name}"))
        else:
            self._todo.append((descriptor, (), f"{label}.{name}"))
            self._give_up(owner, path[1:], label)

    def _method(self, function: FunctionType, owner: Any, label: str) -> None:
        code = function.__code__
        if _is_users(function) and code.co_argcount:
            if self._is_new(function, id(owner)):
                self._function(function, {code.co_varnames[0]: owner})
            return
        self._todo += [(function, (), label), (owner, (), label)]
        if _origin(function) == "installed" and not _is_a(owner, SelfReporting):
            self._guard_all_attributes(owner, label)

    def _function(self, function: FunctionType, arguments: Mapping[str, Any]) -> None:
        """Walks a function. Of a library's, only the closure is followed, which holds what a decorator wraps.

        The environment is the one global that the standard library is known to read, as `os.getenv` does.
        """
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        if not _is_users(function):
            self._todo += [(attempt(partial(getattr, x, "cell_contents")), (), name) for name, x in cells.items()]
            if _origin(function) == "standard" and {"environ", "environb"} & set(function.__code__.co_names):
                self._todo.append((os.environ, (), "os.environ"))
            return
        for part in ("__code__", "__defaults__", "__kwdefaults__"):
            label = f"{function.__name__}.{part}"
            self._todo.append((self.guard((id(function), part), label, partial(getattr, function, part)), (), label))
        self._code(function.__code__, function.__globals__, {**arguments, **cells})

    def _code(self, code: CodeType, namespace: dict[str, Any], variables: Mapping[str, Any]) -> None:
        summary = summarize(code)
        self.stores |= summary.stores
        self.functions.add(code.co_name)
        for kind, root, path, sink in summary.accesses:
            if sink in self._sinks:
                continue
            if kind == "global":
                self._global(namespace, root, path)
            elif kind == "module":
                self._todo += [(sys.modules.get(name), (), name) for name in (root, root.partition(".")[0])]
            elif root in variables:
                if type(value := variables[root]) is CellType:
                    value = self.guard((id(value), root), root, partial(getattr, value, "cell_contents"))
                self._todo.append((value, path, root))
            if kind == "expression" or root in summary.stores or (kind == "variable" and root not in variables):
                self._unroot(path)
        if "super" in code.co_names:
            self._todo += [(variables.get(name), (), name) for name in code.co_varnames[:1]]
        if "globals" in code.co_names:
            for name in summary.strings:
                self._global(namespace, name, ())
        if "setattr" in code.co_names:
            self.stores |= summary.strings
        if summary.reflects and not self._reflects:
            self._reflects = True
            for value, label in self._escaped:
                self._guard_all_attributes(value, label)
        for inner in summary.nested:
            if id(inner) not in self._ignored or inner not in summary.passed:
                self._code(inner, namespace, {name: variables[name] for name in inner.co_freevars if name in variables})

    def _global(self, namespace: dict[str, Any], name: str, path: AccessPath) -> None:
        self._todo.append((self.guard((id(namespace), name), name, partial(namespace.get, name, MISSING)), path, name))

    def _escape(self, value: Any, label: str) -> None:
        kind = type(value)
        if _is_a(value, Tensor | np.generic | CodeType):
            return
        if kind is FunctionType:
            self._function(value, {})
        elif kind is MethodType and type(value.__func__) is FunctionType:
            self._method(value.__func__, value.__self__, label)
        elif kind is MethodType:
            self._todo += [(value.__func__, (), label), (value.__self__, (), label)]
        elif kind is BuiltinMethodType:
            self._todo.append((None if _is_a(value.__self__, ModuleType) else value.__self__, (value.__name__,), label))
        elif _is_a(value, partial):
            self._todo += [(x, (), label) for x in (value.func, *value.args, *value.keywords.values())]
        elif kind is weakref.ref or kind is contextvars.ContextVar:
            read = value if kind is weakref.ref else value.get
            self._todo.append((self.guard((id(value), Item(None)), label, read), (), label))
        elif _is_a(value, threading.local):
            contents = self.guard((id(value), None), label, lambda: (*vars(value), *vars(value).values()))
            self._todo.append((contents, (), label))
        elif _is_a(value, MappingProxyType | MappingView):
            self._todo += [(x, (), label) for x in gc.get_referents(value)]
        elif hasattr(kind, "cache_info"):  # A cached result may be changed in place. Further results do not matter.
            for held in gc.get_referents(value):
                self._todo += [(x, (), label) for x in (list(held.values()) if type(held) is dict else [held])]
        elif _is_a(value, bytearray | array.array | memoryview):
            self.guard((id(value), None), label, partial(bytes, value))
        elif _is_a(value, (*_CONTAINERS, tuple, frozenset)):
            self._contents(value, label)
        elif hasattr(kind, "__array__") and not _is_users(kind) and _origin(kind) != "tandem":
            self._array(value, label)
            return
        if kind not in (*_CONTAINERS, tuple, MethodType, BuiltinMethodType):
            self._object(value, label)

    def _contents(self, container: Any, label: str) -> None:
        if _is_a(container, dict):
            base: Any = OrderedDict if _is_a(container, OrderedDict) else dict
            self.guard((id(container), None), label, lambda: (*base.keys(container), *base.values(container)))
            self._todo += [(key, (), label) for key in base.keys(container) if type(key) not in _IMMUTABLE]
            items = list(base.items(container))
        else:
            base = next(x for x in (list, set, deque, tuple, frozenset) if _is_a(container, x))
            if base in _CONTAINERS:
                self.guard((id(container), None), label, lambda: tuple(base.__iter__(container)))
            items = list(enumerate(base.__iter__(container)))
        self.containers[id(container), None] = container
        for key, item in items:
            if type(item) not in _IMMUTABLE:
                self._todo.append((item, (), f"{label}[{key!r}]" if type(key) in (int, str) else label))

    def _array(self, value: Any, label: str) -> None:
        """Guards a NumPy array, or another library's that converts to one.

        A read-only array is compared too, since an earlier view or the owner of its buffer can still write to it.
        """
        read = partial(host_array, value, label) if hasattr(type(value), "is_cuda") else partial(np.asarray, value)
        if (converted := attempt(read)) is MISSING:
            self._guard_all_attributes(value, label)
        elif converted.dtype.hasobject:
            self._todo.append((self.guard((id(value), None), label, lambda: tuple(read().flat)), (), label))
        else:
            self.guards[id(value), None] = ArrayGuard(label, read)

    def _object(self, value: Any, label: str) -> None:
        is_class, kind = _is_a(value, type), type(value)
        if (is_class or _is_a(value, ModuleType)) and not _is_users(value):
            return
        for base in filter(_is_users, (value if is_class else kind).__mro__):
            for name, member in list(vars(base).items()):
                if name.startswith("__") and _function_of(member) and (is_class or name not in _BOOKKEEPING):
                    self._attribute(value, (name,), label)
        if _is_a(value, SelfReporting):
            return
        if (own := _own(value)) is not None:
            self._todo.append((own.get("__wrapped__"), (), label))
            if kind is not FunctionType and _origin(kind) != "tandem":  # It may gain an attribute that the code tests.
                self.guard((id(own), Item(len)), f"len(vars({label}))", own.__len__)
        self._escaped.append((value, label))
        for name in [name for name in self._unrooted if _has_plainly(value, name)]:
            self._todo += [(value, path, label) for path in self._unrooted[name]]
        library_container = not _is_users(kind) and _is_a(value, Collection) and not hasattr(kind, "__next__")
        if self._reflects or library_container or _origin(kind) == "installed" or hasattr(kind, "__getattr__"):
            self._guard_all_attributes(value, label)

    def _guard_all_attributes(self, value: Any, label: str) -> None:
        """Guards all of an object's attributes."""
        private = _origin(type(value)) == "tandem" and not _is_a(value, Mapping | SelfReporting)
        if private or not self._is_new(value, "open"):
            return
        if (own := _own(value)) is not None and not _is_a(value, ModuleType):
            self._todo.append((own, (), f"vars({label})"))
        namespaces = map(vars, filter(_is_users, (value if _is_a(value, type) else type(value)).__mro__))
        for namespace in [own or {}] if _is_a(value, ModuleType) else namespaces:
            for name in list(namespace):
                if not name.startswith("__"):
                    self._attribute(value, (name,), label)


def ignore_key(value: Any) -> Any:
    """Returns what stands for a callback or an iterable among the ignored: a function's code, or else the value."""
    function = value.__func__ if type(value) is MethodType else value
    return function.__code__ if type(function) is FunctionType else value


def users_code(frame: FrameType) -> CodeType | None:
    """Returns the code that a frame runs, unless that is a library's."""
    return frame.f_code if _module_origin(str(frame.f_globals.get("__name__"))) == "user" else None


def _is_a(value: Any, kinds: Any) -> bool:
    """Tests a value's type. Unlike `isinstance`, it reads no attribute of the value."""
    return issubclass(type(value), kinds)


def _own(value: Any) -> dict[str, Any] | None:
    """Returns an instance's or a module's `__dict__`, if it has one."""
    own = attempt(partial(object.__getattribute__, value, "__dict__"))
    return own if _is_a(own, dict) else None


def _has_plainly(value: Any, name: str) -> bool:
    """Whether an attribute exists that can be followed without running a library's code."""
    if name in (_own(value) or ()):
        return True
    bases = (value if _is_a(value, type) else type(value)).__mro__
    return any(name in vars(x) and (_is_users(x) or type(vars(x)[name]) is MemberDescriptorType) for x in bases)


def _function_of(member: Any) -> FunctionType | None:
    """Returns the Python function behind a method, or behind one of the user's properties."""
    if _is_a(member, staticmethod | classmethod):
        member = member.__func__
    elif _is_a(member, property | cached_property):
        member = member.fget if _is_a(member, property) else member.func
        return member if type(member) is FunctionType and _is_users(member) else None
    return member if type(member) is FunctionType else None


def _is_users(definition: Any) -> bool:
    return _origin(definition) == "user"


def _origin(definition: Any) -> Literal["user", "tandem", "standard", "installed"]:
    """Says whose code a function, a class or a module is."""
    if type(definition) is FunctionType:
        return _module_origin(str(definition.__globals__.get("__name__")))
    return _module_origin(definition.__name__ if _is_a(definition, ModuleType) else str(definition.__module__))


@cache
def _module_origin(name: str) -> Literal["user", "tandem", "standard", "installed"]:
    """Says whose code a module is. An installed one that imports Tandem is meant to be traced, and is the user's."""
    if name.partition(".")[0] == "tandem":
        return "tandem"
    if name in sys.builtin_module_names:
        return "standard"
    namespace = _own(sys.modules.get(name)) or {}
    file = str(namespace.get("__file__"))
    if "site-packages" in file or "dist-packages" in file:
        named = (x for x in namespace.values() if _is_a(x, ModuleType | type | FunctionType))
        homes = (x.__name__ if _is_a(x, ModuleType) else str(x.__module__) for x in named)
        return "user" if any(home.partition(".")[0] == "tandem" for home in homes) else "installed"
    return "standard" if file.startswith(sysconfig.get_path("stdlib")) else "user"
