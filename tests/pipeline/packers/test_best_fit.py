"""The best-fit packer, on sequences whose tokens identify them."""

import numpy as np
import pyarrow as pa
import pytest

from zephon_prep.pipeline.packers import best_fit
from zephon_prep.pipeline.packers.bin_packing import assign_bins
from zephon_prep.pipeline.tokens.sequences import TokenSequences
from zephon_prep.pipeline.tokens.settings import Tokens

DISTRIBUTIONS = {
    "web": lambda rng: rng.lognormal(6.4, 1, 2000) + 1,
    "none short": lambda rng: rng.integers(300, 700, 4000),
    "chat": lambda rng: rng.lognormal(6.3, 0.5, 3000).clip(1, 2048),
    "short": lambda rng: rng.integers(5, 200, 20_000),
}


@pytest.fixture(autouse=True)
def use_small_windows(monkeypatch):
    monkeypatch.setattr(best_fit, "WINDOW_TOKENS", 1 << 19)


def pack_lengths(lengths, block_size, batch_size=1000):
    ids = np.arange(lengths.sum(), dtype=np.uint32)
    rest = TokenSequences(lengths, {"input_ids": ids, "loss_mask": (ids % 3 == 0).astype(np.uint8)})
    packer, batches = best_fit.BestFitPacker(Tokens("", 0, 1 << 32, block_size), keeps_remainder=False), []
    while len(rest):
        first, rest = rest.split(batch_size)
        batches += packer.pack_sequences(first)
    batches += packer.flush()
    assert packer.get_remainder() is None
    return pa.Table.from_batches(batches).combine_chunks().to_batches()[0]


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_blocks_are_full_and_only_longer_sequences_are_divided(name):
    lengths = DISTRIBUTIONS[name](np.random.default_rng(0)).astype(np.int64)
    rows = pack_lengths(lengths, 2048)
    ids, mask, piece_lengths = (rows[field].flatten().to_numpy() for field in ("input_ids", "loss_mask", "seq_lengths"))
    row_lengths = rows["input_ids"].value_lengths().to_pylist()
    assert max(row_lengths) <= 2048 and np.mean(row_lengths) >= 0.99 * 2048
    assert row_lengths == list(map(sum, rows["seq_lengths"].to_pylist()))
    assert np.array_equal(np.sort(ids), np.arange(lengths.sum())) and np.array_equal(mask, ids % 3 == 0)
    pieces = np.split(ids, piece_lengths.cumsum()[:-1])
    assert all((np.diff(piece) == 1).all() for piece in pieces)
    spans = zip(lengths.cumsum() - lengths, lengths.cumsum(), strict=True)
    assert sorted(piece[0] for piece in pieces) == [start for span in spans for start in range(*span, 2048)]


def test_rows_do_not_depend_on_the_batches():
    lengths = DISTRIBUTIONS["web"](np.random.default_rng(1)).astype(np.int64)
    expected = pack_lengths(lengths, 2048, batch_size=len(lengths))
    assert all(pack_lengths(lengths, 2048, batch_size).equals(expected) for batch_size in (1, 77))


def test_rows_are_not_ordered_by_length():
    lengths = np.random.default_rng(2).lognormal(6.4, 1, 450).astype(np.int64)  # one window
    longest = list(map(max, pack_lengths(lengths, 2048)["seq_lengths"].to_pylist()))
    assert abs(np.corrcoef(longest, np.arange(len(longest)))[0, 1]) < 0.2


def test_sequences_that_never_fill_a_block_are_not_buffered_without_bound():
    packer, written = best_fit.BestFitPacker(Tokens("", 0, 256, 2048), keeps_remainder=True), 0
    sequences = TokenSequences(np.full(100, 1100), {"input_ids": np.ones(110_000, np.uint8)})
    for count in range(1, 30):
        written += sum(map(len, packer.pack_sequences(sequences)))
        assert (100 * count - written) * 1100 < best_fit.WINDOW_TOKENS
    written += sum(map(len, packer.flush()))
    remainder = packer.get_remainder()
    assert written + len(remainder) == 2900 and len(remainder.ids) <= best_fit.MAX_REMAINDER_TOKENS


def test_no_bin_exceeds_its_capacity():
    rng = np.random.default_rng(3)
    for _ in range(500):
        capacity = int(rng.choice([1, 2, 7, 64, 600]))
        lengths = rng.integers(1, rng.integers(1, capacity + 1) + 1, rng.integers(1, 60))
        fills = np.bincount(assign_bins(lengths, capacity), lengths)
        assert fills.min() > 0 and fills.max() <= capacity
