"""Finds which hooks a user has written, once, and calls each with the arguments that it takes."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

from treadle.errors import ConfigurationError

Hook = Callable[..., Any]
_Class = TypeVar("_Class", bound=type)
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_defaults: set[int] = set()
_forms: WeakKeyDictionary[Hook, "_Form"] = WeakKeyDictionary()


def default_hooks(cls: _Class) -> _Class:
    """Mark the methods of a base class as defaults, which the loops need not call."""
    # The class keeps them, so that their ids stay theirs even if a test patches one away.
    cls._default_hooks = list(vars(cls).values())  # type: ignore[attr-defined]
    _defaults.update(id(method) for method in vars(cls).values() if inspect.isfunction(method))
    return cls


def defines(owner: object, name: str) -> bool:
    """Whether `owner` has its own version of a hook. One set to `None` is absent."""
    hook = getattr(owner, name, None)
    return hook is not None and id(getattr(hook, "__func__", hook)) not in _defaults


def find(owner: object, name: str, offered: int, *, named_only: bool = False) -> Hook | None:
    """`owner`'s hook as a function of `offered` arguments, or `None` if it has none.

    With `named_only`, `*args` receives only the first argument.
    """
    if not defines(owner, name):
        return None
    hook: Hook = getattr(owner, name)
    form = _form_of(hook)
    missing = form.required[offered:]
    if missing:
        raise ConfigurationError(
            f"{type(owner).__name__}.{name} requires {', '.join(missing)}, but it is called with "
            f"{offered} argument(s) here. Remove the parameter, or give it a default."
        )
    taken = form.positional
    if form.takes_more:
        taken = max(taken, 1) if named_only else offered
    if taken < offered and form.names_loader:
        return lambda *arguments: hook(*arguments[:taken], dataloader_idx=arguments[-1])
    return hook if taken >= offered else lambda *arguments: hook(*arguments[:taken])


class _Form(NamedTuple):
    """What a hook's signature says about calling it."""

    required: list[str]
    positional: int
    takes_more: bool
    names_loader: bool


def _form_of(hook: Hook) -> _Form:
    """Reading a signature takes longer than a small step, so each method's is kept."""
    method = getattr(hook, "__func__", None)
    if inspect.isfunction(method) and method in _forms:
        return _forms[method]
    parameters = inspect.signature(hook).parameters.values()
    positional = [p for p in parameters if p.kind in _POSITIONAL]
    form = _Form(
        [p.name for p in positional if p.default is p.empty],
        len(positional),
        any(p.kind is p.VAR_POSITIONAL for p in parameters),
        any(p.kind is p.KEYWORD_ONLY and p.name == "dataloader_idx" for p in parameters),
    )
    if inspect.isfunction(method):
        _forms[method] = form
    return form


class HookTable:
    """The hooks of one run. An event goes to callbacks, then the module, then closing callbacks.

    Closing callbacks (progress, early stopping, checkpoints) act on what the others left. Each
    lookup gives `None` where there is nothing to call, so a loop pays only for hooks that exist.
    """

    def __init__(
        self,
        trainer: object,
        module: object,
        callbacks: Sequence[Any],
        timed: Callable[[str, Hook], Hook] = lambda section, hook: hook,
    ) -> None:
        self._trainer, self._module, self._timed = trainer, module, timed
        self._opening = [callback for callback in callbacks if not _closing_order(callback)]
        self._closing = sorted(filter(_closing_order, callbacks), key=_closing_order)
        self._found: dict[tuple[str, str, int], Hook | None] = {}

    def method(self, name: str, offered: int = 0, section: str = "hooks") -> Hook | None:
        """The module's own hook."""
        key = ("method", name, offered)
        if key not in self._found:
            hook = find(self._module, name, offered, named_only=name == "backward")
            self._found[key] = hook and self._timed(section, hook)
        return self._found[key]

    def require(self, name: str, offered: int = 0, section: str = "hooks") -> Hook:
        if (hook := self.method(name, offered, section)) is None:
            raise missing(self._module, name)
        return hook

    def opening(self, name: str, offered: int = 0) -> Hook | None:
        """An event for ordinary callbacks and the module. It returns what the module returns."""
        key = ("opening", name, offered)
        if key not in self._found:
            hooks = [*self._of(self._opening, name, offered), self.method(name, offered)]
            self._found[key] = _in_turn(hooks)
        return self._found[key]

    def closing(self, name: str, offered: int = 0) -> Hook | None:
        """An event for closing callbacks."""
        key = ("closing", name, offered)
        if key not in self._found:
            self._found[key] = _in_turn(self._of(self._closing, name, offered))
        return self._found[key]

    def labelled(self, name: str) -> Iterator[tuple[str, Hook]]:
        """The parts of `opening(name)`, under labels that hold from one process to the next."""
        if self.opening(name) is None:
            return
        seen: Counter[str] = Counter()
        for callback in self._opening:
            seen[kind := type(callback).__qualname__] += 1
            for hook in self._of([callback], name, 0):
                yield f"{kind} {seen[kind]} {name}", hook
        if (own := self.method(name)) is not None:
            yield name, own

    def event(self, name: str, offered: int = 0) -> Hook | None:
        """An event for everyone."""
        return _in_turn([self.opening(name, offered), self.closing(name, offered)])

    def open(self, name: str, *arguments: Any) -> None:
        if hook := self.opening(name, len(arguments)):
            hook(*arguments)

    def close(self, name: str, *arguments: Any) -> None:
        if hook := self.closing(name, len(arguments)):
            hook(*arguments)

    def fire(self, name: str, *arguments: Any) -> None:
        self.open(name, *arguments)
        self.close(name, *arguments)

    def _of(self, callbacks: Sequence[object], name: str, offered: int) -> list[Hook]:
        hooks = (find(callback, name, offered + 2) for callback in callbacks)
        return [
            self._timed("hooks", partial(hook, self._trainer, self._module))
            for hook in hooks
            if hook
        ]


def missing(module: object, name: str) -> ConfigurationError:
    return ConfigurationError(f"{type(module).__name__} has no {name}, which this needs. Add one.")


def call(owner: object, name: str, *arguments: Any) -> Any:
    """Call a rarely used hook, if `owner` defines it."""
    hook = find(owner, name, len(arguments))
    return hook(*arguments) if hook else None


def _closing_order(callback: object) -> int:
    return getattr(type(callback), "closing_order", 0)


def _in_turn(candidates: Sequence[Hook | None]) -> Hook | None:
    hooks = [hook for hook in candidates if hook]
    if len(hooks) <= 1:
        return hooks[0] if hooks else None

    def each(*arguments: Any) -> Any:
        for hook in hooks:
            result = hook(*arguments)
        return result

    return each
