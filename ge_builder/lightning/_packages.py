"""Lightning's two packages, and how one class of ours serves both.

`lightning.pytorch` and `pytorch_lightning` hold the same code under two names, and each accepts only its own classes.
A program may import either before or after this module, so every installed one is loaded.
"""

from __future__ import annotations

import functools
import importlib
import sys
from abc import ABC
from typing import Any, ClassVar, Self

_INSTALL = "run `pip install '.[lightning]'` in ge_builder's folder, or `pip install -U lightning`"
_OLDEST = (2, 6)


def _installed() -> list[Any]:
    found, problems = [], []
    for name in sorted(("lightning.pytorch", "pytorch_lightning"), key=lambda name: name not in sys.modules):
        is_used = name in sys.modules
        try:
            package = importlib.import_module(name)
        except ImportError as error:
            problems.append(str(error))
            continue
        if tuple(map(int, package.__version__.split(".")[:2])) >= _OLDEST:
            found.append(package)
            continue
        problems.append(f"{name} is {package.__version__}")
        if is_used:
            found.clear()
            break
    if not found:
        needed = ".".join(map(str, _OLDEST))
        raise ImportError(f"ge_builder.lightning needs Lightning {needed} or newer ({'; '.join(problems)}); {_INSTALL}")
    return found


PACKAGES = _installed()


def in_each(path: str) -> tuple[Any, ...]:
    """What a dotted path such as "strategies.DDPStrategy" names in each package."""
    return tuple(_find(package.__name__, path) for package in PACKAGES)


def _find(package: str, path: str) -> Any:
    module, _, name = f"{package}.{path}".rpartition(".")
    return getattr(importlib.import_module(module), name)


def accept_as(path: str, cls: type) -> None:
    """Make `cls` count as a subclass of this abstract class in each package."""
    for base in in_each(path):
        base.register(cls)


def calling_connector() -> Any:
    """The object that is choosing a new Trainer's accelerator, strategy and precision, or None if it is not calling.

    Lightning has no hook for those choices. It falls back on the CPU or on CUDA for an accelerator that it does not
    know, so ours are put in while it asks us something else.
    """
    connectors = in_each("trainer.connectors.accelerator_connector._AcceleratorConnector")
    frame: Any = sys._getframe(1)
    while frame is not None:
        if frame.f_globals.get("__name__", "").endswith(".accelerator_connector"):
            caller = frame.f_locals.get("self")
            return caller if isinstance(caller, connectors) else None
        frame = frame.f_back
    return None


def package_of(value: object) -> Any:
    """The package that defines the class of `value`."""
    return next(package for package in PACKAGES if type(value).__module__.startswith(f"{package.__name__}."))


class LateBase(ABC):
    """A class whose Lightning base, named by `_base`, comes from the package of the Trainer that gets the instance.

    An instance's real class is a subclass of both, so `super()` works as if that base had been declared.
    """

    _base: ClassVar[str]
    _declared: ClassVar[type]
    _package: ClassVar[Any]

    def __new__(cls, *arguments: Any, **options: Any) -> Self:
        instance: Self = _blank(cls.__dict__.get("_declared", cls), PACKAGES[0].__name__)
        return instance

    def _rebase(self, package: Any) -> None:
        self.__class__ = _with_base(self._declared, package.__name__)

    def __reduce__(self) -> tuple[Any, ...]:
        return _blank, (self._declared, self._package.__name__), self.__dict__


def _blank(cls: type, package: str) -> Any:
    return object.__new__(_with_base(cls, package))


@functools.cache
def _with_base(cls: Any, name: str) -> Any:
    package = sys.modules[name]
    body = {"_declared": cls, "_package": package, "__module__": cls.__module__, "__qualname__": cls.__qualname__}
    return type(cls)(cls.__name__, (cls, _find(name, cls._base)), body)
