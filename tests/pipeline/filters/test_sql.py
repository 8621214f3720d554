"""Expressions of --where and --set, evaluated on single batches."""

import datetime
import os
import subprocess
import sys
from contextlib import suppress
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from zephon_prep import PrepError, UsageError
from zephon_prep.options.build import BuildOptions
from zephon_prep.options.filters import parse_condition
from zephon_prep.options.parsing import parse_options
from zephon_prep.pipeline.filters.database import create_cursor
from zephon_prep.pipeline.filters.operands import BatchOperands
from zephon_prep.pipeline.filters.resolution import resolve_filters

duckdb = pytest.importorskip("duckdb")

from zephon_prep.pipeline.filters.evaluation import SqlEvaluator  # noqa: E402

ROWS = pa.record_batch(
    {
        "n": [1, 2, None],
        "N": [30, 20, 10],
        "text": ["a: b", "12", None],
        "user": ["x", "y", "x"],
        "current_date": [5, 6, 7],
        'a."b': [1, 0, 1],
        "tags": [["p"], ["p", "q"], []],
        "meta": [{"year": 1999}, {"year": 2020}, None],
        "extra": pa.array(['{"lang":"en","p":0.4,"v":1,"l":["a"]}', '{"lang":"de","p":1,"v":"x"}', "3"], pa.json_()),
        "pairs": pa.array([[("k", 1)], [("k", 2)], []], pa.map_(pa.string(), pa.int64())),
        "half": pa.array(np.array([0.5, 1.5, 2.5], np.float16)),
        "price": [Decimal("1.10"), Decimal("2.25"), None],
        "empty": pa.nulls(3),
    }
)


def resolve_options(**options):
    return resolve_filters(parse_options(BuildOptions, {"sources": "in", "out": "out", **options}))


def apply_conditions(*conditions):
    """Return the kept indices and the removed ones by reason. The first batch and later ones use different queries."""
    conditions = resolve_options(where=conditions).conditions
    used_evaluator, results = SqlEvaluator(conditions), []
    for rows in (ROWS[::-1], ROWS[:2]):
        list(used_evaluator.apply_conditions(BatchOperands(rows, ["other"]), "other"))
    for evaluator in (SqlEvaluator(conditions), used_evaluator):
        operands = BatchOperands(ROWS, ["dir/a.jsonl"])
        removed = {reason: indices.tolist() for reason, indices in evaluator.apply_conditions(operands, "a.jsonl")}
        results.append((operands.kept_indices.tolist(), removed))
    assert results[0] == results[1]
    return results[0]


def compute_field(sql):
    assignment = resolve_options(set={"result": sql}).assignments[0]
    return SqlEvaluator([]).compute_field(assignment, BatchOperands(ROWS, ["dir/a.jsonl"]), "a.jsonl")


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ("n > 1", [1]),
        ("NOT n > 1", [0]),
        ("n < 2 OR N = 10 -- a comment", [0, 2]),
        ("n::DOUBLE > 1.5;", [1]),
        ("text = 'a: b'", [0]),
        ("text LIKE '%''%' OR text[1:2] = '12'", [1]),
        ("user = 'y' AND \"current_date\" = 6", [1]),
        ('"a.""b" = 1', [0, 2]),
        ("text.upper().starts_with('A')", [0]),
        ("len(list_filter(tags, lambda n: n = 'q')) = 1", [1]),
        ("list_reduce(tags || ['r'], lambda a, b: a || b) = 'pr'", [0]),
        ("[tag for tag in tags if length(tag) < n] = ['p', 'q']", [1]),
        ("meta.year > 2000 AND meta['year'] < 2021 AND (meta).year = 2020", [1]),
        ("meta IS NOT NULL AND meta.absent IS NULL", [0, 1]),
        ("extra.lang LIKE 'e%' AND extra IS NOT NULL", [0]),
        ("extra.p > 0", [0, 1]),
        ("extra->>'lang' = 'de'", [1]),
        ("extra.v = 'x'", [1]),
        ("list_contains(extra.l, 'a')", [0]),
        ("pairs['k'] = 2", [1]),
        ("half > 1", [1, 2]),
        ("absent IS NULL AND empty.a.b IS NULL", [0, 1, 2]),
        ("year(absent) > 2000 OR length(empty) > 1 OR n = 1", [0]),
        ("absent", []),
        ("word_count(absent) > 0 OR word_count(text) = 2", [0]),
        ("_source = 'dir/a.jsonl'", [0, 1, 2]),
        ("true", [0, 1, 2]),
        ("age(DATE '2020-01-02', DATE '2020-01-01') = INTERVAL 1 DAY", [0, 1, 2]),
    ],
)
def test_a_condition_keeps_the_rows_for_which_it_is_true(sql, expected):
    assert apply_conditions(sql)[0] == expected


def test_each_condition_sees_only_the_rows_that_earlier_ones_kept():
    conditions = ["digits: text SIMILAR TO '[0-9]+'", "text::INT > 5", "word_count(text) = 1", "n = 1"]
    assert apply_conditions(*conditions) == ([], {"digits": [0, 2], "n = 1": [1]})


@pytest.mark.parametrize(
    ("sql", "expected_type", "expected"),
    [
        ("n * 0.1", pa.float64(), [0.1, 0.2, None]),
        ("[0.5]", pa.list_(pa.float64()), [[0.5]] * 3),
        ("list_sum([n, N])", pa.int64(), [31, 22, 10]),
        ("n::DECIMAL(4, 1)", pa.decimal128(4, 1), [1, 2, None]),
        ("price + price", pa.decimal128(4, 2), [Decimal("2.20"), Decimal("4.50"), None]),
        ("half", pa.float16(), [0.5, 1.5, 2.5]),
        ("absent + 1", pa.null(), [None] * 3),
        ("coalesce(absent, 0.5)", pa.float64(), [0.5] * 3),
        ("to_json(meta)", pa.json_(), ['{"year":1999}', '{"year":2020}', None]),
        ("{'words': word_count(text)}", pa.struct({"words": pa.int64()}), [{"words": n} for n in (2, 1, None)]),
        ("_source", pa.string(), ["dir/a.jsonl"] * 3),
        ("make_date(2020, 1, n)", pa.date32(), [datetime.date(2020, 1, 1), datetime.date(2020, 1, 2), None]),
    ],
)
def test_types_of_computed_fields(sql, expected_type, expected):
    values = compute_field(sql)
    assert (values.type, values.to_pylist()) == (expected_type, expected)


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("n >", "syntax error"),
        ("named:", "without selection list"),
        ("true; SELECT 1", "expected one expression"),
        ("true; CREATE TABLE t (n INT)", "expected one expression"),
        ("true FROM range(3)", "expected one expression"),
        ("true UNION SELECT false", "expected one expression"),
        ("true, false", "expected one expression"),
        ("n AS m", "expected one expression"),
        ("true) OR (true", "syntax error"),
        ("n IN (SELECT 1)", "subqueries"),
        ("row_number() OVER () < 5", "window functions"),
        ("n > avg(n)", r"avg\(\) reads or returns several rows"),
        ("n > geomean(n)", r"in geomean\(\), avg\(\)"),
        ("unnest(tags) = 'p'", "several rows"),
        ("COLUMNS(*) > 1", "Name each field"),
        ("n > $1", "parameters"),
        ("random() < 0.5", r"random\(\) is nondeterministic"),
        ("[RANDOM() for tag in tags] = []", "nondeterministic"),
        ("created < now()", "nondeterministic"),
        ("created < CURRENT_DATE", "current_date is nondeterministic"),
        ("created < ago(INTERVAL 1 DAY)", r"in ago\(\), current_timestamp is nondeterministic"),
        ("age(created) > INTERVAL 1 DAY", "nondeterministic"),
        ("created.age() > INTERVAL 1 DAY", "nondeterministic"),
        ("lenght(text) > 1", 'no function "lenght". Did you mean "length"'),
        ("word_count(lower(text)) > 1", "takes one field"),
        ("drop: n > 1", "built-in reason"),
    ],
)
def test_invalid_sql_is_rejected_without_reading_any_source(sql, message):
    with pytest.raises(UsageError, match=message):
        resolve_options(where=sql)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"where": ["a: n > 1", "a: n > 2"]}, "given twice"),
        ({"where": "text = '\udcff'"}, "UTF-8"),
        ({"set": {"_source": "1"}}, "shard's name"),
        ({"set": {"n": "1"}, "cast": {"n": "string"}}, "--cast applies before --set"),
        ({"drop": {"id": "ids.txt"}}, "FIELD=@LIST"),
    ],
)
def test_invalid_options(options, message):
    with pytest.raises(UsageError, match=message):
        resolve_options(**options)


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("n", "the result is BIGINT"),
        ("text::INT > 1", "Could not convert.*TRY_CAST"),
        ("text > 1", "Cannot compare"),
        ("text.key = 1", 'field "text" is string, so it has no key "key"'),
        ("word_count(n) > 1", 'takes text, but field "n" is int64'),
    ],
)
def test_an_error_names_its_condition_and_shard(sql, message):
    evaluator = SqlEvaluator(resolve_options(where=["N > 0", f"second: {sql}"]).conditions)
    with suppress(PrepError):  # a valid first batch leads to the combined query
        list(evaluator.apply_conditions(BatchOperands(ROWS[1:], ["a"]), "a.jsonl"))
    with pytest.raises(PrepError, match=f'--where "second" failed on a.jsonl: .*{message}'):
        list(evaluator.apply_conditions(BatchOperands(ROWS, ["a"]), "a.jsonl"))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("long: n > 1", ("long", "n > 1")),
        ("min-score.2:n>1", ("min-score.2", "n>1")),
        ("n::INT > 1", ("n::INT > 1",) * 2),
        ("a:n::INT > 1", ("a", "n::INT > 1")),
        ("url = 'http://a'", ("url = 'http://a'",) * 2),
    ],
)
def test_a_name_precedes_a_single_colon(text, expected):
    assert parse_condition(text) == expected


def test_flags_add_to_the_conditions_of_a_job_or_replace_them_by_name(tmp_path):
    (tmp_path / "job.yaml").write_text("where:\n- a: n > 1\n- 'b: n > 2'\n- n > 3\n")
    filters = resolve_options(job=tmp_path / "job.yaml", where=["n > 4", "a: n > 0"])
    assert [sql for _, sql in filters.settings.conditions] == ["n > 0", "n > 2", "n > 3", "n > 4"]


def test_only_the_source_fields_that_are_used_are_read():
    filters = resolve_options(set={"a": "lower(a)", "b": "c.d || _source"}, where="b = list_apply(e, lambda x: x)[1]")
    assert filters.settings.list_columns_read(["b", "f"]) == ["f", "a", "c", "e"]


def test_the_database_has_no_file_access(tmp_path):
    (tmp_path / "a.txt").write_text("text")
    with pytest.raises(duckdb.PermissionException):
        create_cursor().execute("FROM read_text(?)", [str(tmp_path / "a.txt")])
    with pytest.raises(duckdb.InvalidInputException, match="locked"):
        create_cursor().execute("SET TimeZone = 'Asia/Tokyo'")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_database_ignores_the_machines_time_zone_and_starts_no_thread():
    script = """
import os
from zephon_prep.pipeline.filters.database import create_cursor
thread_count = len(os.listdir("/proc/self/task"))
result = create_cursor().execute("SELECT year(to_timestamp(0)), hour(to_timestamp(0))").fetchall()
print(result, len(os.listdir("/proc/self/task")) - thread_count)
"""
    environment = os.environ | {"TZ": "Asia/Tokyo", "LC_ALL": "th_TH.UTF-8", "OPENBLAS_NUM_THREADS": "1"}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True) == "[(1970, 0)] 0\n"
