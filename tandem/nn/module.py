"""Module: a function with parameters, and the containers of modules."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, ClassVar, Self

from tandem.compiler.ir.graph import layer
from tandem.compiler.ir.primitives import require
from tandem.frontend.dependencies import Watched, depend_on
from tandem.frontend.scope import current_scope
from tandem.frontend.state import assign_all, copies
from tandem.frontend.tensor import Parameter, Tensor, is_tracing, unsupported_attribute
from tandem.functions.creation import TensorLike

__all__ = ["Buffer", "Module", "ModuleList", "Sequential"]


class Buffer(Tensor):
    """State of a module that no optimizer changes, such as a running mean."""

    def __init__(self, value: TensorLike, persistent: bool = True) -> None:
        require(not is_tracing(), "a buffer is made once, so make it outside the compiled function")
        super().__init__(value)
        self.persistent = persistent


def _members(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, list | tuple | dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _members(f"{name}.{key}", item)
    elif isinstance(value, Module | Parameter | Buffer):
        yield name, value


def _attributes(module: Module) -> dict[str, Any]:
    """Returns `vars(module)`, without making a trace depend on every attribute."""
    attributes: dict[str, Any] = object.__getattribute__(module, "__dict__")
    return attributes


class Module(Watched):
    """The base of layers and models. Its parameters, buffers and children are its attributes, also inside containers.

    A compiled function is traced again when an attribute that it reads changes, as `training` does in `eval`.
    """

    training = True

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no forward method")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with layer(type(self).__name__):
            return self.forward(*args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        """A value given to a parameter or a buffer is assigned to it, so that a compiled function can do so too."""
        old = _attributes(self).get(name)
        if isinstance(old, Parameter | Buffer) and not isinstance(value, Parameter | Buffer | Module | None):
            old.assign(value)
            return
        require(
            not ((scope := current_scope()) and isinstance(old, Tensor) and old in scope.captured and value is not old),
            f"{name!r} is read and then replaced, which would happen only once, in the trace; make it an nn.Buffer",
        )
        super().__setattr__(name, value)

    zero_grad = unsupported_attribute("gradients are values here, so there are none to clear")
    to = unsupported_attribute("a module has no device and no type of its own; give them to td.jit")

    def register_buffer(self, name: str, value: TensorLike, persistent: bool = True) -> None:
        setattr(self, name, None if value is None else Buffer(value, persistent))

    def _own(self, kind: type) -> list[tuple[str, Any]]:
        attributes, found = _attributes(self), list[tuple[str, Any]]()
        depend_on(self, f"the number of attributes of a {type(self).__name__}", attributes.__len__)
        for name, value in list(attributes.items()):
            members = list(_members(name, value))
            if members or value is None:
                getattr(self, name)  # A trace now depends on it.
            found += [pair for pair in members if isinstance(pair[1], kind)]
        return found

    def named_children(self) -> list[tuple[str, Module]]:
        return self._own(Module)

    def children(self) -> list[Module]:
        return [child for _, child in self.named_children()]

    def _walk(self, prefix: str = "") -> Iterator[tuple[str, Module]]:
        yield prefix, self
        for name, child in self.named_children():
            yield from child._walk(f"{prefix}{name}.")

    def _tensors(self, *kinds: type) -> list[tuple[str, Any]]:
        return [(prefix + name, x) for prefix, part in self._walk() for kind in kinds for name, x in part._own(kind)]

    def named_modules(self) -> Iterator[tuple[str, Module]]:
        return _once((prefix[:-1], part) for prefix, part in self._walk())

    def modules(self) -> Iterator[Module]:
        return (part for _, part in self.named_modules())

    def named_parameters(self) -> Iterator[tuple[str, Parameter]]:
        return _once(self._tensors(Parameter))

    def parameters(self) -> Iterator[Parameter]:
        return (x for _, x in self.named_parameters())

    def named_buffers(self) -> Iterator[tuple[str, Buffer]]:
        return _once(self._tensors(Buffer))

    def _state(self) -> dict[str, Tensor]:
        return {name: x for name, x in self._tensors(Parameter, Buffer) if getattr(x, "persistent", True)}

    def state_dict(self) -> dict[str, Tensor]:
        """Returns a snapshot of the parameters and the buffers, which later training does not change."""
        return copies(self._state())

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        assign_all(self._state(), state, f"the state of a {type(self).__name__}", strict=strict)

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        for x in self.parameters():
            x.requires_grad = requires_grad
        return self

    def apply(self, function: Callable[[Module], Any]) -> Self:
        for child in self.children():
            child.apply(function)
        function(self)
        return self

    def __repr__(self) -> str:
        tensors = ", ".join(f"{name}={x.type}" for name, x in self._own(Parameter))
        children = "".join(f"\n({name}): {child}" for name, child in self.named_children())
        return f"{type(self).__name__}({tensors}{children}".replace("\n", "\n  ") + ("\n)" if children else ")")


def _once(named: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """Drops repeated items, so that one that is shared keeps its first name."""
    names: dict[Any, str] = {}
    for name, value in named:
        names.setdefault(value, name)
    return ((name, value) for value, name in names.items())


class ModuleList(Module):
    def __init__(self, modules: Iterable[Module] = ()) -> None:
        for module in modules:
            self.append(module)

    def append(self, module: Module) -> Self:
        require(isinstance(module, Module), f"a {type(self).__name__} holds modules, not {module!r}")
        setattr(self, str(len(self)), module)
        return self

    def __iter__(self) -> Iterator[Module]:
        return iter(self.children())

    def __len__(self) -> int:
        return len(self.children())

    def __getitem__(self, position: int | slice) -> Any:
        found = list(self)[position]
        return self._holding(found) if isinstance(found, list) else found

    def _holding(self, modules: list[Module]) -> ModuleList:
        return ModuleList(modules)


class Sequential(ModuleList):
    def __init__(self, *modules: Module | Mapping[str, Module]) -> None:
        for module in modules:
            if isinstance(module, Mapping):
                _attributes(self).update(module)
            else:
                self.append(module)

    def _holding(self, modules: list[Module]) -> ModuleList:
        return Sequential(*modules)

    def forward(self, x: Any) -> Any:
        for module in self:
            x = module(x)
        return x


class Stateless(Module):
    """The module form of a function. It takes the function's parameters after the first `operands` as its own."""

    function: ClassVar[Callable[..., Any]]
    operands: ClassVar[int]

    def __init_subclass__(cls, of: Callable[..., Any] | None = None, operands: int = 1) -> None:
        if of:
            cls.function, cls.operands, cls.__doc__ = staticmethod(of), operands, of.__doc__

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        signature = inspect.signature(type(self).function)
        own = signature.replace(parameters=list(signature.parameters.values())[self.operands :])
        bound = own.bind(*args, **kwargs)
        bound.apply_defaults()
        self._names = tuple(bound.arguments)
        for name, value in bound.arguments.items():
            setattr(self, name, Buffer(value) if getattr(value, "ndim", 0) else value)

    def forward(self, *operands: TensorLike) -> Any:
        return type(self).function(*operands, **{name: getattr(self, name) for name in self._names})
