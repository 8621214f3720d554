"""Compute a digest of a callable and everything that it references.

A pickle cannot serve as the digest: it holds paths and line numbers, and its sets are ordered by the hash seed.
"""

import copyreg
import dis
import hashlib
import sys
from annotationlib import Format, ForwardRef, get_annotations
from collections import ChainMap
from collections.abc import Callable, Iterator
from importlib.util import resolve_name
from types import CodeType, FunctionType, GetSetDescriptorType, MappingProxyType, MethodType, ModuleType
from typing import Any

from zephon_prep.pipeline.transforms.callables import CachedFunction, is_global_random_method, resolve_lazy_import
from zephon_prep.pipeline.transforms.modules import is_installed

# Class attributes that give a location, or that are derived from the others and differ between processes.
_IGNORED_ATTRIBUTES = (
    "__module__",
    "__firstlineno__",
    "__slotnames__",
    "__classdictcell__",
    "__annotat",
    "__signature__",
    "_abc_",
    "__pydantic_core_schema__",
    "__pydantic_validator__",
    "__pydantic_serializer__",
    "__pydantic_parent_namespace__",
)
_CODE_ATTRIBUTES = "code consts names varnames freevars argcount posonlyargcount kwonlyargcount flags exceptiontable"

# By id. Holding each object keeps its id from being reused.
type _Memo = ChainMap[int, tuple[object, bytes]]


class Fingerprint:
    """Library objects are hashed by name, and the user's by their code and state."""

    def __init__(self, root: Callable[..., Any]) -> None:
        self.user_modules: set[str] = set()
        self.imports: set[str] = set()  # inside functions, where a pickle does not see them
        self._root_package = str(getattr(root, "__module__", "")).partition(".")[0]
        self.digest = self._hash_value(root, ChainMap()).hex()

    def _hash_value(self, value: Any, memo: _Memo) -> bytes:
        if type(value) in (type(None), bool, int, float, str):
            return ascii(value).encode() + b"\0"
        if type(value) in (bytes, bytearray):
            return hashlib.sha256(value).digest()
        if id(value) not in memo:
            memo[id(value)] = (value, b"cycle")
            hashes = [self._hash_value(part, memo) for part in self._get_parts(resolve_lazy_import(value))]
            if isinstance(value, set | frozenset):
                # Inside a cycle a hash depends on what was visited before, so items do not share memo entries.
                hashes += sorted(self._hash_value(item, memo.new_child()) for item in value)
            type_name = type(resolve_lazy_import(value)).__qualname__
            memo[id(value)] = (value, hashlib.sha256(b"".join([type_name.encode(), *hashes])).digest())
        return memo[id(value)][1]

    def _get_parts(self, value: Any) -> list[Any]:
        if type(value) in (list, tuple):
            return list(value)
        if type(value) in (dict, MappingProxyType):
            return list(value.items())
        if is_global_random_method(value):
            return ["random", value.__name__]
        match value:
            case set() | frozenset():  # the items' classes go into the shared memo, to be hashed only once
                classes = sorted(set(map(type, value)), key=lambda cls: (cls.__module__, cls.__qualname__))
                return [type(value), getattr(value, "__dict__", None), *classes]
            case FunctionType():
                return self._get_function_parts(value)
            case CodeType():
                return [getattr(value, f"co_{name}") for name in _CODE_ATTRIBUTES.split()]
            case type():
                return self._get_class_parts(value)
            case ModuleType():  # all members, since they may be looked up by any name
                names = sorted(vars(value)) if self._is_user_module(value.__name__) else []
                return [value.__name__, *((name, vars(value)[name]) for name in names if not name.startswith("__"))]
            case MethodType():
                return [value.__func__, value.__self__]
            case property():
                return [type(value), value.fget, value.fset, value.fdel]
            case GetSetDescriptorType():
                return [value.__qualname__]
            case ForwardRef():
                return [value.__forward_arg__]
        if isinstance(value, CachedFunction | staticmethod | classmethod):
            return [value.__wrapped__]
        reduce = copyreg.dispatch_table.get(type(value))
        reduced = reduce(value) if reduce else value.__reduce_ex__(4)
        if isinstance(reduced, str):
            return [getattr(value, "__module__", None), reduced]
        return [list(part) if isinstance(part, Iterator) else part for part in reduced]

    def _get_class_parts(self, cls: type) -> list[Any]:
        if not self._is_user_module(cls.__module__):
            return [cls.__module__, cls.__qualname__]
        members = {name: vars(cls)[name] for name in sorted(vars(cls)) if not name.startswith(_IGNORED_ATTRIBUTES)}
        if str(cls.__doc__).startswith(f"{cls.__name__}("):  # generated by dataclass, with its defaults' addresses
            del members["__doc__"]
        return [cls.__name__, type(cls), cls.__bases__, members, get_annotations(cls, format=Format.FORWARDREF)]

    def _get_function_parts(self, function: FunctionType) -> list[Any]:
        namespace, closure = function.__globals__, [cell.cell_contents for cell in function.__closure__ or ()]
        if not self._is_user_module(namespace.get("__name__", "")):
            return [function.__module__, function.__qualname__, closure]  # a decorator may hold the user's function
        instructions, referenced = list(_get_instructions(function.__code__)), {}
        for index, instruction in enumerate(instructions):
            name = instruction.argval
            if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME") and name in namespace and name != "__file__":
                referenced[name] = namespace[name]
            elif instruction.opname == "IMPORT_NAME":
                level, members = (operand.argval for operand in instructions[index - 2 : index])
                module = resolve_name("." * level + name, namespace.get("__package__"))
                self.imports |= {module, *(f"{module}.{member}" for member in members or ())}
        defaults = function.__defaults__, function.__kwdefaults__
        return [function.__name__, function.__code__, defaults, closure, referenced, vars(function)]

    def _is_user_module(self, name: str) -> bool:
        module = sys.modules.get(name)
        if module is None or name == "__main__":
            return True
        path = getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", ())), None)
        if path is None or path.endswith((".so", ".pyd")):
            return False
        if is_installed(path):
            return name.partition(".")[0] == self._root_package and self._root_package not in sys.stdlib_module_names
        self.user_modules.add(module.__name__)
        return True


def _get_instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from (instruction for instruction in dis.get_instructions(code) if instruction.opname != "EXTENDED_ARG")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _get_instructions(constant)
