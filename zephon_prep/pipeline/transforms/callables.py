"""Pickle a callable so that loading it needs none of the user's files."""

import io
import random
import sys
import types
from collections.abc import Callable
from contextlib import ExitStack
from functools import lru_cache, partial, partialmethod
from typing import Any

import cloudpickle

CachedFunction = type(lru_cache(len))


def pickle_by_value(function: Callable[..., Any], module_names: set[str]) -> bytes:
    file = io.BytesIO()
    with ExitStack() as registrations:
        for name in module_names - cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(sys.modules[name])
            registrations.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
        _Pickler(file).dump(function)
    return file.getvalue()


def is_global_random_method(value: object) -> bool:
    """Recognize `from random import choice`. By value, it would give every task the driver's generator state."""
    is_method = isinstance(value, types.MethodType | types.BuiltinMethodType)
    return is_method and getattr(random, getattr(value, "__name__", ""), None) == value


def resolve_lazy_import(value: Any) -> Any:
    """Return the object behind Python 3.15's `lazy import`, or else `value`."""
    return value.resolve() if type(value) is getattr(types, "LazyImportType", None) else value


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CachedFunction):  # the usual way to load a model once; otherwise pickled by name
            return _cache_function, (value.__wrapped__, value.cache_parameters())
        if isinstance(value, partialmethod):  # its default pickle cannot be loaded
            return partial(partialmethod, value.func, *value.args, **value.keywords), ()
        if is_global_random_method(value):
            return getattr, (random, value.__name__)
        if (resolved := resolve_lazy_import(value)) is not value:
            return resolve_lazy_import, (resolved,)
        try:
            return super().reducer_override(value)
        except NameError:  # cloudpickle evaluates annotations, which may use names imported under TYPE_CHECKING
            return super().reducer_override(_copy_without_annotations(value))


def _cache_function(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return lru_cache(**parameters)(function)


def _copy_without_annotations(function: types.FunctionType) -> types.FunctionType:
    copy = types.FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
    for name in ("__name__", "__qualname__", "__module__", "__doc__", "__dict__", "__defaults__", "__kwdefaults__"):
        setattr(copy, name, getattr(function, name))
    return copy
