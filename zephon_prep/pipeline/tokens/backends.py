"""The libraries that encode text, behind one interface. Each takes a definition as JSON and uses one thread.

The choice among them depends on a fixed probe, never on the documents.
"""

import os
from functools import lru_cache
from importlib import import_module
from importlib.metadata import version
from typing import NamedTuple, Protocol

import msgspec
import numpy as np
import numpy.typing as npt

from zephon_prep.errors import import_extra
from zephon_prep.pipeline.tokens.definition import HIDDEN_PREFIX, Definition

type TokenIds = npt.NDArray[np.uint32]
PROBE_TEXTS = [
    "",
    " ",
    "The quick brown fox. I'm sure they've said DON'T, we'Re 'll o'clock\u2019s!",
    "  leading,   inner\t\tand trailing  \n\n \r\n\r\n\n   x \n",
    "a" + " " * 70 + "b" + "\n" * 40 + "\t" * 20,
    "1 12 123 1234  1234567890 3.14e-10 1,000 x86_64 \u0661\u0662\u0663 \u00b2\u00bd\u2167",
    "def f(x):\n    return {'camelCase': x**2}  # https://example.com/a?b=c&d=%20\n",
    # Unicode normalization: composed and decomposed forms, the order of combining marks, compatibility characters
    "caf\u00e9 cafe\u0301 a\u0301\u0323 \u212b \ufb01 \uff21\uff42 \u1112\u1161\u11ab \u0130\u0131 \u1e9e \u03a3\u03c2",
    "日本語のテキスト。中文 한국어 Привет мир שלום مرحبا नमस्ते ภาษาไทย",
    "\U0001f468\u200d\U0001f469\u200d\U0001f467 \U0001f1e9\U0001f1ea \u2764\ufe0f \U0001f44d\U0001f3fd",
    "a\u00a0b\u0085c\u2003 d\u2028e\u3000\u3000f\u200bg\ufeffh\u180ei\u00ad \x1c\x1f \u2581j\u2581\u2581\ufffd\u0120",
    # Letters, digits and combining marks of Unicode 15 to 17, on which the libraries' tables can differ
    *(f"a{character}'s 1{character}\u0323" for character in "\U00031350\u1c89\U00010d40\u0897\u088f\U00011de0\u1ad6"),
    # Every byte that UTF-8 can contain
    "".join(map(chr, range(0x100))),
    " ".join(map(chr, [*range(0x100, 0x800, 0x40), 0x800, *range(0x1000, 0x10000, 0x1000)])),
    "\U00010000 \U00040000 \U00080000 \U000c0000 \U0010ffff",
    "a" * 1000 + "." * 301 + "0" * 100,
]
MAX_PROBED_TOKENS = 500


class EncodedTexts(NamedTuple):
    ids: TokenIds  # [token]
    lengths: npt.NDArray[np.int64]  # [text]


class TokenizerBackend(Protocol):
    """Unless it is created with `match_special_tokens`, it encodes the text of a special token as ordinary text."""

    name: str

    def encode_texts(self, texts: list[str]) -> EncodedTexts:
        """Return the ids of one or more texts. No special token is added."""


class FastokensBackend:
    def __init__(self, definition: str, match_special_tokens: bool = False) -> None:
        os.environ.setdefault("FASTOKENS_BPE_THREADS", "1")  # it has no parameter for this
        self.name = f"fastokens {version('fastokens')}"
        self._tokenizer = import_module("fastokens").Tokenizer.from_json_str(definition)
        self._split_special_tokens = not match_special_tokens

    def encode_texts(self, texts: list[str]) -> EncodedTexts:
        ids, offsets = self._tokenizer.encode_batch_flat(texts, split_special_tokens=self._split_special_tokens)
        return EncodedTexts(np.frombuffer(ids, "<u4"), np.diff(np.frombuffer(offsets, "<i8")))


class TokenizersV0Backend:
    format_version = "1.0"  # the latest that it loads

    def __init__(self, definition: str, match_special_tokens: bool = False) -> None:
        library = import_extra("tokenizers", "tokens")
        self.name = f"tokenizers {library.__version__}"
        self._tokenizer = library.Tokenizer.from_str(definition)
        self._tokenizer.encode_special_tokens = not match_special_tokens

    def encode_texts(self, texts: list[str]) -> EncodedTexts:
        # encode_batch would start a thread pool, after which the driver could not fork its workers.
        encodings = (self._tokenizer.encode(text, add_special_tokens=False) for text in texts)
        return _join_ids([np.array(encoding.ids, np.uint32) for encoding in encodings])

    def decode_ids(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=False))

    def get_vocabulary(self) -> dict[str, int]:
        return dict(self._tokenizer.get_vocab())


class TokenizersV1Backend:
    format_version = "2.0"

    def __init__(self, definition: str, match_special_tokens: bool = False) -> None:
        library = import_extra("tokenizers", "tokens")
        library.set_max_threads(1)
        self.name = f"tokenizers {library.__version__}"
        self._tokenizer = library.Tokenizer.from_str(definition).compile()
        self._settings = {"add_special_tokens": False, "encode_special_tokens": not match_special_tokens}

    def encode_texts(self, texts: list[str]) -> EncodedTexts:
        encodings = self._tokenizer.encode_batch(texts, **self._settings)
        return _join_ids([np.from_dlpack(encoding.ids_dlpack) for encoding in encodings])

    def decode_ids(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=False))

    def get_vocabulary(self) -> dict[str, int]:
        return dict(self._tokenizer.get_vocab())


def _join_ids(arrays: list[TokenIds]) -> EncodedTexts:
    return EncodedTexts(np.concatenate(arrays), np.fromiter(map(len, arrays), np.int64, len(arrays)))


def get_reference_class() -> type[TokenizersV0Backend | TokenizersV1Backend]:
    """Return the backend for the installed version of `tokenizers`, whose ids any other backend must reproduce."""
    is_v0 = import_extra("tokenizers", "tokens").__version__.startswith("0.")
    return TokenizersV0Backend if is_v0 else TokenizersV1Backend


@lru_cache(1)  # forked workers inherit the driver's entry
def select_backend(definition: str, match_special_tokens: bool) -> tuple[TokenizerBackend, str | None]:
    """Return fastokens if it gives the ids of `tokenizers` on the probe; else `tokenizers`, with the reason."""
    parsed = msgspec.json.decode(definition) | {"decoder": None}  # fastokens must not fail on an unused component
    reference = get_reference_class()(msgspec.json.encode(parsed).decode(), match_special_tokens)
    is_byte_level = (parsed.get("pre_tokenizer") or {}).get("type") == "ByteLevel"
    if isinstance(reference, TokenizersV1Backend) and not is_byte_level:
        return reference, "fastokens is faster only with a plain ByteLevel pre-tokenizer"
    backend, fallback_reason = _probe_fastokens(parsed, reference, match_special_tokens)
    if fallback_reason and is_byte_level and isinstance(reference, TokenizersV0Backend):
        # Its ByteLevel fast path needs a token for every byte, which SmolLM2 lacks. An equivalent Sequence takes the
        # general path, which is still 5 times as fast as tokenizers 0.23.
        parsed["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [parsed["pre_tokenizer"]]}
        return _probe_fastokens(parsed, reference, match_special_tokens)
    return backend, fallback_reason


def _probe_fastokens(
    definition: Definition, reference: TokenizerBackend, match_special_tokens: bool
) -> tuple[TokenizerBackend, str | None]:
    texts = PROBE_TEXTS + _make_added_token_texts(definition)
    try:
        candidate = FastokensBackend(msgspec.json.encode(definition).decode(), match_special_tokens)
        actual, expected = candidate.encode_texts(texts), reference.encode_texts(texts)
        if np.array_equal(actual.ids, expected.ids) and np.array_equal(actual.lengths, expected.lengths):
            return candidate, None
    except Exception as error:  # tokenizers 0.23 raises plain Exception
        return reference, f"fastokens failed on this tokenizer ({error})"
    return reference, "fastokens gives other ids for this tokenizer"


def _make_added_token_texts(definition: Definition) -> list[str]:
    """Return texts with added tokens in the contexts that their flags distinguish, ordinary tokens first."""
    tokens = sorted(definition["added_tokens"], key=lambda token: token["special"])
    contents = [token["content"].removeprefix(HIDDEN_PREFIX) for token in tokens[:MAX_PROBED_TOKENS]]
    return ["".join(contents), *(f"{text}a{text}b  {text}  {text.upper()}\n{text}{text}" for text in contents)]
