"""Turn token ids back into text, with the tokenizer that a version stores."""

import json
from collections.abc import Callable, Sequence
from compression import zstd

from zephon_prep.pipeline.tokens.backends import get_reference_class
from zephon_prep.pipeline.tokens.definition import HIDDEN_PREFIX, downgrade_if_required


def load_token_decoder(compressed_definition: bytes) -> Callable[[Sequence[int]], str]:
    """Return a function that decodes ids, special tokens included. It reads no file and makes no request."""
    definition = json.loads(zstd.decompress(compressed_definition).decode().replace(HIDDEN_PREFIX, ""))
    backend_class = get_reference_class()
    downgrade_if_required(definition, backend_class.format_version)
    backend = backend_class(json.dumps(definition))
    return lambda ids: backend.decode_ids(list(map(int, ids)))
