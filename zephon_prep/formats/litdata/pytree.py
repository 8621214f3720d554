"""litData's classic item: a size for each leaf, then the leaves. The index gives their kinds and how they nest."""

import json
import pickle
import struct
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from itertools import accumulate, count
from typing import Any

import numpy as np
import numpy.typing as npt

from zephon_prep.errors import PrepError, import_extra, quote_name
from zephon_prep.formats.decoding import require_valid, translate_decoding_error
from zephon_prep.formats.litdata.packed_json import unpack_json

# litData stores an index into one of these lists.
NUMPY_TYPES = "i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 c8 c16 ?".split()  # noqa: SIM905
TORCH_TYPES = "f4 f4 f8 f8 c8 c8 c16 c16 f2 f2 bfloat16 u1 i1 i2 i2 i4 i4 i8 i8 ? u2".split()  # noqa: SIM905
_FLAT_ARRAYS = {"no_header_numpy": NUMPY_TYPES, "no_header_tensor": TORCH_TYPES}
_MEDIA = {  # the class name of each one's serializer in litdata, without the suffix
    **{name.lower(): name for name in ("Video", "Audio", "Image", "Nifti", "Mesh", "PDF", "Graph", "PIL", "JPEG")},
    "tifffile": "TIFF",
    "jpeg_array": "JPEGArray",
}
_SEQUENCES: dict[str, Callable[[Any], Any]] = {
    "builtins.list": list,
    "builtins.tuple": tuple,
    "collections.namedtuple": tuple,
    "collections.deque": deque,
}
_MAPPINGS: dict[str, Callable[[Any], Any]] = {
    "builtins.dict": dict,
    "collections.defaultdict": dict,
    "collections.OrderedDict": OrderedDict,
}

ItemBuilder = Callable[[bytes, list[int]], Any]  # from an item and the offsets of its leaves


class ItemDecoder:
    """Leaves outside `columns` are never decoded, so they need neither pickle nor litdata."""

    def __init__(
        self, kinds: Sequence[str], spec: str, location: str, columns: Sequence[str] | None, allow_pickle: bool
    ) -> None:
        self._kinds, self._location, self._allow_pickle = kinds, location, allow_pickle
        self._sizes = struct.Struct(f"<{len(kinds)}I")
        leaves = count()
        try:
            self._build = self._compile_node(json.loads(spec)[1], leaves, columns)
            require_valid(next(leaves) == len(kinds), "data_spec and data_format count different leaves")
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            raise PrepError(f"the index does not describe the items of {location}: {error}.") from None

    def __call__(self, item: bytes) -> Any:
        try:
            offsets = list(accumulate(self._sizes.unpack_from(item), initial=self._sizes.size))
            require_valid(offsets[-1] == len(item), "the leaves of an item do not add up to its size")
            return self._build(item, offsets)
        except PrepError, MemoryError:
            raise
        except Exception as error:  # pickle and the media libraries raise classes of their own
            raise translate_decoding_error(self._location, error) from error

    def _compile_node(
        self, node: dict[str, Any], leaves: Iterator[int], columns: Sequence[str] | None = None
    ) -> ItemBuilder:
        kind, children = node["type"], node["children_spec"]
        if columns is not None and kind not in _MAPPINGS:
            raise PrepError(f"the rows of {self._location} are not dicts, so `columns` cannot select from them.")
        if kind is None:
            index = next(leaves)
            decode = self._get_leaf_decoder(self._kinds[index])
            return lambda item, offsets: decode(item[offsets[index] : offsets[index + 1]])
        if kind in _SEQUENCES:
            sequence, members = _SEQUENCES[kind], [self._compile_node(child, leaves) for child in children]
            return lambda item, offsets: sequence([member(item, offsets) for member in members])
        require_valid(kind in _MAPPINGS, f"{kind} is not a known container")
        builders = {}
        for key, child in zip(_get_keys(node), children, strict=True):
            if columns is None or key in columns:
                builders[key] = self._compile_node(child, leaves)
            else:
                _skip_leaves(child, leaves)
        mapping = _MAPPINGS[kind]
        fields = [(key, builders.get(key, lambda *_: None)) for key in (builders if columns is None else columns)]
        return lambda item, offsets: mapping([(key, field(item, offsets)) for key, field in fields])

    def _get_leaf_decoder(self, kind: str) -> Callable[[bytes], Any]:
        name, _, detail = kind.partition(":")
        if name in _FLAT_ARRAYS:
            dtype = get_flat_array_type(kind)
            return lambda data: np.frombuffer(data, dtype).copy()
        name = detail if detail in _MEDIA else name  # as litdata does: "file:jpeg" is an image
        if name in _LEAF_DECODERS:
            return _LEAF_DECODERS[name]
        if name == "pickle":
            if not self._allow_pickle:
                raise PrepError(
                    f"{self._location} holds pickled values, which can run code when they are read. If you trust it, "
                    "open it with Dataset.from_path(..., allow_pickle=True); or exclude them with `columns`."
                )
            return pickle.loads
        if name not in _MEDIA:
            raise PrepError(f"{self._location} needs the custom serializer {quote_name(kind)}. Read it with litdata.")
        serializers = import_extra("litdata.streaming.serializers", "litdata")
        options = {"allow_pickle": self._allow_pickle} if name == "graph" else {}
        serializer = getattr(serializers, f"{_MEDIA[name]}Serializer")(**options)
        serializer.setup(kind)
        return serializer.deserialize  # type: ignore[no-any-return]


def get_flat_array_type(kind: str) -> np.dtype[Any]:
    name, _, code = kind.partition(":")
    return _get_dtype(_FLAT_ARRAYS[name], int(code))


def get_top_level_keys(spec: str) -> Collection[str] | None:
    root = json.loads(spec)[1]
    return _get_keys(root) if root["type"] in _MAPPINGS else None


def _get_keys(node: dict[str, Any]) -> list[Any]:
    context = node["context"]
    keys = context["dict_context"] if isinstance(context, dict) else json.loads(context)
    return [tuple(key) if isinstance(key, list) else key for key in keys]


def _skip_leaves(node: dict[str, Any], leaves: Iterator[int]) -> None:
    if node["type"] is None:
        next(leaves)
    for child in node["children_spec"]:
        _skip_leaves(child, leaves)


def _get_dtype(types: list[str], code: int) -> np.dtype[Any]:
    require_valid(0 <= code < len(types) and types[code] != "bfloat16", f"array type {code} is not a NumPy number")
    return np.dtype(types[code])


def _decode_array(byte_order: str, types: list[str], data: bytes) -> npt.NDArray[Any]:
    code, rank = struct.unpack_from(f"{byte_order}II", data)
    shape = struct.unpack_from(f"{byte_order}{rank}I", data, 8)
    return np.frombuffer(data, _get_dtype(types, code), offset=8 + 4 * rank).reshape(shape).copy()


_LEAF_DECODERS: dict[str, Callable[[bytes], Any]] = {
    "str": bytes.decode,
    "text": bytes.decode,
    "bytes": bytes,
    "file": bytes,
    "bool": lambda data: struct.unpack("?", data)[0],
    "int": lambda data: struct.unpack("<q", data)[0],
    "float": lambda data: struct.unpack("<d", data)[0],
    "json": unpack_json,
    "numpy": partial(_decode_array, "<", NUMPY_TYPES),
    "tensor": partial(_decode_array, ">", TORCH_TYPES),
}
