"""--start-token, and decoding with the tokenizer that a version stores."""

import pytest
from msgspec.structs import replace

from tests.support.datasets import read_index, write_shard
from tests.support.download_models import get_model_directory
from tests.support.tokens import END, build_ids, make_tokenizer, save_tokenizer
from zephon_prep import PrepError, build, reindex
from zephon_prep.catalog.records import CURRENT_RULES
from zephon_prep.options.build import BuildOptions
from zephon_prep.pipeline.tokens.decoding import load_token_decoder
from zephon_prep.pipeline.tokens.start_token import list_start_token_ids
from zephon_prep.pipeline.tokens.tokenizer import find_tokenizer

VOCABULARY = {END: 0, "<s>": 1, "<unk>": 2, "a": 3, "b": 4}


def make_template(*prefix):
    pieces = [{"SpecialToken": {"id": token, "type_id": 0}} for token in prefix]
    pieces.append({"Sequence": {"id": "A", "type_id": 0}})
    tokens = {token: {"id": token, "ids": [VOCABULARY[token]], "tokens": [token]} for token in prefix}
    return {"type": "TemplateProcessing", "single": pieces, "pair": pieces, "special_tokens": tokens}


def save_model(directory, post_processor):
    model = {"type": "WordLevel", "unk_token": "<unk>", "vocab": VOCABULARY}
    definition = make_tokenizer(model, "WhitespaceSplit", [END, "<s>"]) | {"post_processor": post_processor}
    return save_tokenizer(definition, directory / "model")


@pytest.mark.parametrize(
    ("post_processor", "start_token", "start_id"),
    [
        (make_template("<s>"), None, 1),
        (make_template("<s>"), "none", None),
        (make_template(), "auto", None),
        (None, "<s>", 1),
    ],
)
def test_the_start_token_precedes_each_document(tmp_path, post_processor, start_token, start_id):
    ids, recorded = build_ids(["a b", ""], tmp_path, save_model(tmp_path, post_processor), start_token=start_token)
    start = [] if start_id is None else [start_id]
    assert ids == [*start, 3, 4, 0, *start, 0] and recorded.get("start_token_id") == start_id


@pytest.mark.parametrize(
    "post_processor",
    [
        {"type": "Sequence", "processors": [{"type": "ByteLevel"}, make_template("<s>")]},  # as in Llama 3
        {"type": "RobertaProcessing", "cls": ["<s>", 1], "sep": [END, 0]},
        {"type": "TemplateProcessing", "single": [{"ids": [1]}, {"seq": "A"}, {"ids": [0]}]},  # format 2.0
    ],
)
def test_each_form_of_post_processor(post_processor):
    assert list_start_token_ids(post_processor) == [1]


@pytest.mark.parametrize(("start_token", "message"), [(None, "with 2 tokens"), ("<S>", 'Did you mean "<s>"')])
def test_an_ambiguous_or_unknown_start_token_is_an_error(tmp_path, start_token, message):
    with pytest.raises(PrepError, match=message):
        build_ids(["a"], tmp_path, save_model(tmp_path, make_template("<s>", END)), start_token=start_token)


def test_an_existing_dataset_gets_no_start_token_until_it_is_rebuilt(data, out, tmp_path, monkeypatch):
    options = {"tokenizer": save_model(tmp_path, make_template("<s>")), "block_size": 1}
    write_shard(data / "a.jsonl", [{"text": "a b"}])
    with monkeypatch.context() as patch:
        patch.setattr(
            "zephon_prep.pipeline.published_versions.CURRENT_RULES", replace(CURRENT_RULES, start_token=False)
        )
        build(data, out, **options)
    assert not build(data, out, **options).published and not reindex(out)["published"]
    assert "start_token_id" not in read_index(out)["config"]["tokenizer"]
    assert build(data, out, rebuild=True, **options).tokens == 4


def test_the_stored_definition_decodes_text_and_special_tokens(tmp_path):
    def decode_ids(model, ids):
        options = BuildOptions(sources=["in"], out="out", tokenizer=str(model), block_size=1)
        return load_token_decoder(find_tokenizer(options).compressed_definition)(ids)

    assert decode_ids(get_model_directory("gpt2"), [15496, 40304, 50256]) == "Hello café<|endoftext|>"
    assert decode_ids(save_model(tmp_path, None), [1, 3, 0]) == f"<s> a {END}"  # whose special tokens are renamed
