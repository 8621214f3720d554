"""`batch_format="causal_lm"`, against a token-by-token reference and against a real model."""

import random
from itertools import accumulate, batched, chain

import numpy as np
import pyarrow as pa
import pytest
import torch

from tests.reader.writers import (
    make_memory_dataset,
    make_rank_loaders,
    rewrite_index,
    write_litdata_tokens,
    write_tables,
)
from tests.support.datasets import read_index
from zephon_prep import UsageError
from zephon_prep.reader import Dataset, Loader
from zephon_prep.reader.torch import TorchLoader

EOS, START, VOCAB_SIZE, BLOCK_SIZE = 1, 2, 64, 16
KINDS = ["concat", "concat-start", "concat-same", "foreign", "best-fit", "none", "chat"]
EVALUATION = {"batch_format": "causal_lm", "shuffle": False, "drop_last": False}


def make_token_dataset(directory, kind, sha256="0" * 64):
    """Return a dataset and its rows. A row is a list of documents, each a list of (token id, whether it has a loss)."""
    rng, start_id = random.Random(kind), {"concat-start": START, "concat-same": EOS}.get(kind)
    bodies = [rng.choices(range(3, VOCAB_SIZE), k=rng.choice([0, 0, 1, 3, 6, 14])) for _ in range(60)]
    documents = [
        [(token_id, kind != "chat" or rng.random() < 0.6) for token_id in [start_id, *body, EOS] if token_id]
        for body in bodies
    ]
    tokenizer = {"sha256": sha256, "vocab_size": VOCAB_SIZE, "eos_token_id": EOS, "start_token_id": start_id}
    config = {} if kind == "foreign" else {"tokenizer": tokenizer}
    if kind.startswith(("concat", "foreign")):
        stream = [(number, token) for number, document in enumerate(documents) for token in document]
        blocks = [block for block in batched(stream, BLOCK_SIZE, strict=False) if len(block) == BLOCK_SIZE]
        rows = [
            [[token for owner, token in block if owner == number] for number in dict.fromkeys(dict(block))]
            for block in blocks
        ]
        write_litdata_tokens(directory, [np.array([token_id for _, (token_id, _) in stream], "u2")], BLOCK_SIZE)
    else:
        rows = [[]]
        for document in documents:
            if rows[-1] and (kind == "none" or sum(map(len, rows[-1])) + len(document) > BLOCK_SIZE):
                rows.append([])
            rows[-1].append(document)
        columns = {
            "input_ids": pa.array([[token[0] for token in chain(*row)] for row in rows], pa.list_(pa.uint16())),
            "seq_lengths": pa.array([list(map(len, row)) for row in rows], pa.list_(pa.int32())),
        }
        if kind == "chat":
            columns["loss_mask"] = pa.array(
                [[+token[1] for token in chain(*row)] for row in rows], pa.list_(pa.uint8())
            )
        write_tables(directory, [pa.table(columns)[:9], pa.table(columns)[9:]])
        is_packed = kind != "none"
        config["packing"] = {
            "method": "best-fit" if is_packed else "none",
            "block_size": (is_packed and BLOCK_SIZE) or None,
        }
    index = read_index(directory)
    index["config"] |= config
    rewrite_index(directory, index)
    return Dataset.from_path(kind, directory), rows


@pytest.fixture(autouse=True)
def use_one_thread():
    """On a busy machine, torch's thread pool makes tiny operations many times slower."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)


@pytest.fixture(scope="module")
def token_datasets(tmp_path_factory):
    return {kind: make_token_dataset(tmp_path_factory.mktemp(kind), kind) for kind in KINDS}


def make_expected_row(documents, width):
    input_ids, labels, position_ids = [], [], []
    for document in [*documents, [(EOS, False)] * (width - sum(map(len, documents)))]:
        for position, (token_id, has_loss) in enumerate(document):
            input_ids.append(token_id)
            labels.append(token_id if has_loss and position else -100)
            position_ids.append(position)
    return input_ids, labels, position_ids


def get_rows(batch):
    return list(zip(*(batch[name].tolist() for name in ("input_ids", "labels", "position_ids")), strict=True))


@pytest.mark.parametrize("kind", KINDS)
def test_each_layout_gives_the_labels_positions_and_lengths_of_its_documents(kind, token_datasets):
    dataset, rows = token_datasets[kind]
    loader = Loader(dataset, 5, eos_token_id=EOS if kind == "foreign" else None, cu_seq_lens=True, **EVALUATION)
    for batch, batch_rows in zip(loader, batched(rows, 5, strict=False), strict=True):
        row_lengths = [sum(map(len, row)) for row in batch_rows]
        width = max(row_lengths) if kind == "none" else BLOCK_SIZE
        assert get_rows(batch) == [make_expected_row(row, width) for row in batch_rows]
        with_padding = ([*map(len, row), width - length] for row, length in zip(batch_rows, row_lengths, strict=True))
        lengths = list(filter(None, chain(*with_padding)))
        assert batch["cu_seq_lens_q"].tolist() == batch["cu_seq_lens_k"].tolist() == [0, *accumulate(lengths)]
        assert batch["max_length_q"] == batch["max_length_k"] == max(lengths)
        assert (batch["input_ids"].dtype, batch["cu_seq_lens_q"].dtype) == (torch.int64, torch.int32)


@pytest.mark.parametrize("pad_last", [False, True])
def test_a_mixture_of_all_layouts_has_each_row_once_on_any_world_size(pad_last, token_datasets, small_windows):
    datasets = [dataset for dataset, _ in token_datasets.values()]
    expected = [make_expected_row(row, BLOCK_SIZE) for _, rows in token_datasets.values() for row in rows]
    settings = {"batch_format": "causal_lm", "eos_token_id": EOS, "drop_last": False, "pad_last": pad_last}
    orders = []
    for world_size in (1, 12):
        steps = zip(*make_rank_loaders(datasets, 12, world_size, **settings), strict=True)
        orders.append([row for batches in steps for batch in batches for row in get_rows(batch)])
    assert orders[0] == orders[1]
    assert sorted(orders[0][: len(expected)]) == sorted(expected)
    padding_labels = [labels for _, labels, _ in orders[0][len(expected) :]]
    assert len(expected) % 12 and padding_labels == [[-100] * BLOCK_SIZE] * (pad_last * -len(expected) % 12)


def test_workers_give_the_batches_of_the_loader_under_a_schedule(token_datasets):
    datasets = [token_datasets[kind][0] for kind in ("concat", "chat")]
    settings = {"batch_format": "causal_lm", "mixture": {0: {"concat": 1, "chat": 0}, 3: {"concat": 1, "chat": 3}}}
    loader = Loader(datasets, 4, **settings)
    batches = TorchLoader(Loader(datasets, 4, **settings), num_workers=2, persistent_workers=True)
    for _ in range(3):
        assert list(map(get_rows, batches)) == list(map(get_rows, loader))


def test_shorter_blocks_are_padded_to_the_longest(token_datasets):
    dataset, _ = token_datasets["concat"]
    short = Dataset.from_path("short", dataset.path, block_size=4)
    [batch] = Loader([dataset, short], 1000, **EVALUATION)
    assert batch["input_ids"].shape == (len(dataset) + len(short), BLOCK_SIZE)
    assert (batch["position_ids"][:, 4:] == torch.arange(12)).all(1).logical_and(
        (batch["labels"][:, 4:] == -100).all(1)
    ).sum() == len(short)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("cu_seq_lens", [False, True])
def test_the_loss_of_a_batch_equals_that_of_its_documents_one_by_one(attention, cu_seq_lens, token_datasets):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=VOCAB_SIZE, initializer_range=0.5, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention).requires_grad_(False)
    for kind, (dataset, rows) in token_datasets.items():
        batch = next(iter(Loader(dataset, 4, eos_token_id=EOS, cu_seq_lens=cu_seq_lens, **EVALUATION)))
        losses = []
        for document in chain(*rows[:4]):
            token_ids, has_loss = map(torch.tensor, zip(*document, strict=True))
            logits = model(token_ids[None]).logits[0]
            losses += torch.nn.functional.cross_entropy(logits[:-1], token_ids[1:], reduction="none")[has_loss[1:]]
        expected = pytest.approx(torch.stack(losses).mean().item(), rel=1e-5)
        assert model(**batch).loss.item() == expected
        assert kind == "none" or model(**batch | {"use_cache": True}).loss.item() != expected


def test_cumulative_lengths_have_the_names_that_transformers_reads(token_datasets):
    flash_attention = pytest.importorskip("transformers.modeling_flash_attention_utils")
    batch = next(iter(Loader(token_datasets["chat"][0], 4, cu_seq_lens=True, **EVALUATION)))
    added_names = batch.keys() - {"input_ids", "labels", "position_ids", "use_cache"}
    assert len(added_names) == 4 and added_names <= flash_attention.FlashAttentionKwargs.__optional_keys__


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("foreign", {}, "records no end token.*Pass eos_token_id"),
        ("foreign", {"eos_token_id": 70_000}, "uint16 tokens .* cannot hold"),
        ("foreign", {"eos_token_id": "</s>"}, "must be a whole number"),
        ("concat", {"eos_token_id": 5}, "records 1"),
        ("chat", {"columns": ["input_ids"]}, "Omit `columns`"),
        ("chat", {"batch_format": "rows", "cu_seq_lens": True}, "apply only to"),
        ("rows", {}, "needs token ids"),
    ],
)
def test_invalid_settings_are_rejected(kind, settings, message, token_datasets):
    dataset = make_memory_dataset([8]) if kind == "rows" else token_datasets[kind][0]
    with pytest.raises(UsageError, match=message):
        Loader(dataset, 4, **EVALUATION | settings)


def test_packed_rows_of_another_tokenizer_are_rejected(token_datasets, tmp_path):
    other, _ = make_token_dataset(tmp_path, "best-fit", sha256="1" * 64)
    with pytest.raises(UsageError, match="ids are not comparable"):
        Loader([token_datasets["concat"][0], other], 4, **EVALUATION)


def test_a_rank_with_only_padding_has_a_loss_of_zero(token_datasets):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=VOCAB_SIZE, **sizes))
    dataset, _ = token_datasets["chat"]
    [real], [padding] = make_rank_loaders(dataset, 2 * len(dataset) + 2, 2, pad_last=True, **EVALUATION)
    assert model(**padding).loss.item() == 0
    assert model(**real).loss.item() == pytest.approx(model(**real | {"num_items_in_batch": None}).loss.item())
