"""cloudpickle, extended to what it cannot serialize on Python 3.15.

Annotations and imports are now evaluated lazily, and may name what only a type checker imports.
Nothing here changes the object that is serialized.
"""

import ast
import functools
import importlib
import sys
import threading
import weakref
from annotationlib import Format, ForwardRef, get_annotations
from contextlib import suppress
from types import FunctionType, LazyImportType, ModuleType
from typing import IO, Any, NewType, ParamSpec, TypeAliasType, TypeVar, TypeVarTuple

import cloudpickle

_LOCK_FACTORIES = {type(factory()): factory for factory in (threading.Lock, threading.RLock)}


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self._visited_aliases: set[TypeAliasType] = set()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, FunctionType | type):
            _register_if_unimportable(sys.modules.get(value.__module__))
        match value:
            case FunctionType() if not _is_importable(value):
                return super().reducer_override(_copy_function(value))
            case type():
                return _add_class_annotations(value, super().reducer_override(value))
            case ModuleType() if sys.modules.get(value.__name__) is value:
                return _import_module, (value.__name__, _list_submodules(value.__name__))
            case LazyImportType():
                return _return_argument, (value.resolve(),)
            case ForwardRef():
                create = functools.partial(ForwardRef, module=value.__forward_module__)
                return create, (value.__forward_arg__,)
            # Each process gets a new, released lock. An Event or a Queue contains one.
            case _ if type(value) in _LOCK_FACTORIES:
                return _LOCK_FACTORIES[type(value)], ()
            case _ if type(value) is weakref.ref and (referent := value()) is not None:
                return weakref.ref, (referent,)
            # pickle stores the rest by name, which a script or a function cannot provide.
            case TypeVar() if not _is_importable(value) and not _has_readable_bounds(value):
                return TypeVar, (value.__name__,)
            case TypeVarTuple() | ParamSpec() | sentinel() if not _is_importable(value):
                return type(value), (value.__name__,)
            case TypeAliasType() if not _is_importable(value):
                return self._reduce_alias(value)
            case NewType() if not _is_importable(value):
                return NewType, (value.__name__, value.__supertype__)
            case functools._lru_cache_wrapper() if not _is_importable(value):
                return _create_cache, (value.__wrapped__, value.cache_parameters())
        return super().reducer_override(value)

    def _reduce_alias(self, alias: TypeAliasType) -> Any:
        """An alias that is recursive, or cannot be evaluated, becomes an alias of Any."""
        value = Any
        if alias not in self._visited_aliases:
            self._visited_aliases.add(alias)
            with suppress(Exception):
                value = alias.__value__
        create = functools.partial(TypeAliasType, type_params=alias.__type_params__)
        return create, (alias.__name__, value)


def _register_if_unimportable(module: ModuleType | None) -> None:
    """Serialize the functions and classes of `module` by value if an import cannot provide them.

    A module without a spec was created at run time. One that is still being imported has started
    this run from its top level, and importing it in the fork server would start another.
    """
    if isinstance(module, ModuleType) and module.__name__ != "__main__":
        spec = getattr(module, "__spec__", None)
        is_unimportable = spec is None or getattr(spec, "_initializing", False)
        if is_unimportable and sys.modules.get(module.__name__) is module:
            cloudpickle.register_pickle_by_value(module)


def _is_importable(value: Any) -> bool:
    """Return whether another process can find `value` by its module and name."""
    module_name = getattr(value, "__module__", None)
    if module_name in (None, "__main__", *cloudpickle.list_registry_pickle_by_value()):
        return False
    target: object = sys.modules.get(module_name or "")
    for name in getattr(value, "__qualname__", value.__name__).split("."):
        target = getattr(target, name, None)
    return target is value


def _read_annotations(owner: Any) -> dict[str, Any]:
    """Return the annotations as values, or as strings if evaluating them raises."""
    try:
        return get_annotations(owner)
    except Exception:
        return get_annotations(owner, format=Format.STRING)


def _has_readable_bounds(variable: TypeVar) -> bool:
    try:
        _ = (variable.__bound__, variable.__constraints__)
    except Exception:
        return False
    return True


def _add_class_annotations(cls: type, reduction: Any) -> Any:
    """cloudpickle drops the annotations of a class that it serializes by value."""
    match reduction:
        case (_, _, (dict() as attributes, _), *_):
            attributes.pop("__annotations_cache__", None)
            if annotations := _read_annotations(cls):
                attributes["__annotations__"] = annotations
    return reduction


def _copy_function(function: FunctionType) -> FunctionType:
    """Return a copy whose annotations cloudpickle can read."""
    copy = FunctionType(
        function.__code__,
        function.__globals__,
        function.__name__,
        function.__defaults__,
        function.__closure__,
        function.__kwdefaults__,
    )
    copy.__dict__.update(function.__dict__)
    copy.__module__ = function.__module__
    copy.__qualname__ = function.__qualname__
    copy.__doc__ = function.__doc__
    copy.__annotations__ = _read_annotations(function)
    return copy


def _list_submodules(package: str) -> list[str]:
    return [name for name in (*sys.modules, *sys.lazy_modules) if name.startswith(f"{package}.")]


def _import_module(name: str, submodules: list[str]) -> ModuleType:
    """Code reaches `urllib.request` through `urllib`, whose import does not load it."""
    module = importlib.import_module(name)
    if aliases := [ast.alias(other) for other in submodules if other not in sys.modules]:
        # `lazy import` is valid only at the top level of a module.
        tree = ast.Module([ast.Import(aliases, is_lazy=True)])
        exec(compile(ast.fix_missing_locations(tree), __file__, "exec"), {})
    return module


def _return_argument(value: object) -> object:
    return value


def _create_cache(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)
