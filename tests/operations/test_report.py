import base64
import io
import math
import os
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image

from tests.support.datasets import make_documents, run_cli, snapshot_files, write_shard
from tests.support.download_models import get_model_directory
from zephon_prep import PrepError, UsageError, build, report
from zephon_prep.operations.report import sampling, values
from zephon_prep.operations.report.charts import create_histogram, format_share
from zephon_prep.reader import Dataset
from zephon_prep.storage import Storage

MARKUP = "</dd><script>alert(1)</script><img src=x onerror=alert(2)>\"'{{ 7*7 }}"


class Page(HTMLParser):
    def __init__(self, content):
        super().__init__()
        self.elements, self.parts = [], []
        self.feed(content)
        self.text = " ".join(" ".join(self.parts).split())

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.parts.append(data)

    def get_attributes(self, name):
        return [attributes[name] for _, attributes in self.elements if name in attributes]


def create_page(directory, **options):
    path = Path(report(directory, out=directory.parent / "report.html", **options).out)
    return Page(path.read_text())


def encode_image(image_format):
    Image.new("RGB", (20, 10), "teal").save(content := io.BytesIO(), image_format)
    return content.getvalue()


def test_a_curated_dataset(data, out):
    pytest.importorskip("duckdb")
    rows = [
        {"id": n, "text": " ".join(f"w{n}x{k}" for k in range(100 + n)), "meta": {"score": n / 7}} for n in range(40)
    ]
    copy = rows[5] | {"id": 40, "text": rows[5]["text"].replace("w5x9 ", "EDITED ")}
    write_shard(data / "0.jsonl", [*rows[:30], copy, {"id": 41, "text": "tiny"}])
    write_shard(data / "1.jsonl", rows[30:])
    build(data, out, val_shards=1, dedup="near")
    build(data, out, val_shards=1, dedup="near", where="short:length(text) > 10")
    with pytest.raises(PrepError):
        build(data / "absent", out)
    before = snapshot_files(out)
    page = create_page(out)
    assert snapshot_files(out) == before
    for expected in (
        "Read 42 100% short \u22121 2.4% Near duplicates \u22121 2.4% Kept 40 95.2%",
        "short 1 row data/0.jsonl id 41 text tiny",
        "train 30 75.0%",
        "val 10 25.0%",
        "text length in characters",
        "meta.score",
        "From all 30 rows of train",
        "version 1: 41 rows version 2: 40 rows",
        "added --where short:length(text) > 10",
        "build failed",
        "Row 29 id 29",
    ):
        assert expected in page.text
    assert {" EDITED", " w5x9"} <= set(page.parts)  # each is an element of its own


def test_markup_stays_text_and_only_raster_images_are_embedded(data, tmp_path):
    images = [encode_image(name) for name in ("PNG", "JPEG", "GIF", "WEBP")]
    contents = [*images, b'<svg xmlns="http://www.w3.org/2000/svg" onload="alert(3)"/>', None]
    rows = [{MARKUP: MARKUP * n + "\u202e", "image": {"bytes": content}} for n, content in enumerate(contents)]
    build(write_shard(data / "<b>.parquet", rows), out := tmp_path / "<i>name")
    page = create_page(out)
    assert MARKUP + "\\u202e" in page.parts and "<i>name" in page.text
    assert not {"script", "i", "a", "link", "iframe"} & {tag for tag, _ in page.elements}
    assert not any(name.startswith("on") for _, attributes in page.elements for name in attributes)
    assert [base64.b64decode(uri.partition(";base64,")[2]) for uri in page.get_attributes("src")] == images

    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    document = subprocess.check_output([chromium, *flags, (tmp_path / "report.html").as_uri()], text=True, timeout=120)
    assert "<script" not in document and document.count("<img ") == len(images)


def test_images_are_embedded_within_a_budget(monkeypatch):
    image = encode_image("PNG")
    monkeypatch.setattr(values, "MAX_TOTAL_IMAGE_BYTES", 2 * len(image))
    cells = values.CellFormatter().format_row({"images": [image] * 3})
    assert [bool(cell.image_uri) for cell in cells] == [True, True, False]
    assert (cells[2].name, "too large" in cells[2].runs[0].text) == ("images[2]", True)


@pytest.mark.parametrize("options", [{}, {"packing": "best-fit"}, {"compression": "zstd"}], ids=str)
def test_tokens_are_decoded(data, out, options):
    write_shard(data / "a.jsonl", [{"text": f"Document <b>{n}</b> is naïve." + " Yes." * (n % 3)} for n in range(50)])
    build(data, out, tokenizer=get_model_directory("gpt2"), block_size=32, **options)
    page = create_page(out)
    assert "</b> is naïve." in page.text and "<|endoftext|> Document 2 ·" in page.text
    assert "Document within a row length in tokens" in page.text


@pytest.mark.parametrize("layout", ["arrow", "pytree"])
def test_values_of_any_type(data, out, layout):
    columns = {"float": [math.nan, math.inf, -1.7e308, 1.7e308], "list": [[1.0], [2.0, 3.0], [4.0], [5.0]]}
    if layout == "arrow":
        columns |= {
            "null": pa.nulls(4),
            "time": pa.array([0, 1, 2, None], pa.timestamp("ns")),
            "map": pa.array([[("a", 1)]] * 4, pa.map_(pa.string(), pa.int8())),
            "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((4, 2, 2))),
            "large": pa.array([0, 1, 2, 2**64 - 1], pa.uint64()),
            "half": pa.array(np.arange(4, dtype=np.float16)),
        }
    build(write_shard(data / "a.parquet", pa.table(columns)), out, layout=layout)
    assert "Row 0 float nan list [1.0]" in create_page(out).text


def test_the_sample_is_bounded_and_spread(data, out, monkeypatch):
    build(write_shard(data / "a.jsonl", make_documents(20_000, length=20)), out, chunk_size="200kB")
    dataset = Dataset.from_path("test", out)
    sample = sampling.sample_dataset(dataset)
    ids = sample.measurements["id", ""]
    assert len(set(ids)) == sample.row_count <= 32 * 256
    assert np.histogram(ids, 10, (0, 20_000))[0].min() > 400
    assert [row["id"] for row in sample.shown_rows.values()] == list(sample.shown_rows)
    monkeypatch.setattr(sampling, "TOTAL_BYTES", 30_000)
    assert sampling.sample_dataset(dataset).range_count == 3
    assert "From a sample: 768 of the 20,000 rows" in create_page(out).text
    monkeypatch.setattr(sampling, "MAX_RANGE_BYTES", 10)
    assert "No sample was read" in create_page(out).text


def test_huge_values_and_thousands_of_fields_give_a_small_page(data, out, tmp_path):
    row = {"text": "word " * 1_000_000, "nested": {f"m{n}": n for n in range(1000)}} | {f"f{n}": n for n in range(1000)}
    build(write_shard(data / "a.parquet", [row]), out)
    assert "only the first 40 fields" in create_page(out).text
    assert (tmp_path / "report.html").stat().st_size < 50_000


@pytest.mark.parametrize(
    "numbers", [[0, 1], [2**63, 2**63 + 1], [-1.7e308, 1.7e308], [0.0, 5e-324], [*range(50), 10**9], [-5, 0, 0, 900]]
)
def test_a_histogram_counts_each_finite_value_once(numbers):
    histogram = create_histogram("x", "", [*numbers, None, math.nan])
    assert sum(bar.value for bar in histogram.bars) == len(numbers)
    assert histogram.bars[0].value and len(histogram.bars) <= 24


def test_shares_do_not_round_to_nothing_or_everything():
    assert [format_share(count, 10**6) for count in (0, 1, 10**6 - 1, 10**6)] == ["0%", "<0.1%", ">99.9%", "100%"]


def test_a_bucket_and_the_command(data, bucket):
    build(write_shard(data / "a.jsonl", make_documents(600)), f"{bucket}/web")
    result = run_cli("report", f"{bucket}/web", "--out", f"{bucket}/report.html")
    assert result.stdout.startswith(f"Wrote {bucket}/report.html"), result.stderr
    assert "From all 600 rows" in Page(Storage().read(f"{bucket}/report.html").decode()).text


def test_a_format_1_dataset(tmp_path):
    indexes = sorted((Path(__file__).parents[1] / "fixtures").rglob("_prep/versions"))
    assert indexes
    for directory in (path.parents[1] for path in indexes):
        assert report(directory, out=tmp_path / "report.html").sampled_rows


def test_errors(data, tmp_path):
    shard = write_shard(data / "a.jsonl", make_documents(1))
    with pytest.raises(PrepError, match="no published dataset"):
        report(data, out=tmp_path / "report.html")
    with pytest.raises(UsageError, match="ends with .html"):
        report(data, out=shard)
