import pytest

from zephon_prep.storage import urls

FILE = "https://host/data/a.parquet"
SIGNATURE_QUERIES = [
    "X-Amz-Algorithm=AWS4&X-Amz-Credential={0}&X-Amz-Date={0}&X-Amz-Security-Token={0}&X-Amz-Signature={0}",
    "AWSAccessKeyId={0}&Expires={0}&Signature={0}",
    "X-Goog-Algorithm=GOOG4&X-Goog-Credential={0}&X-Goog-Date={0}&X-Goog-Signature={0}",
    "GoogleAccessId={0}&Expires={0}&Signature={0}",
    "sv={0}&sp=r&st={0}&se={0}&sr=b&skoid={0}&sig={0}",
    "Policy={0}&Signature={0}&Key-Pair-Id={0}",
    "temp_url_sig={0}&temp_url_expires={0}",
    "access_token={0}",
    "api_key={0}",
]


@pytest.mark.parametrize("signature_query", SIGNATURE_QUERIES)
@pytest.mark.parametrize("url", [FILE, "https://host/blob/17", "https://host/get?id=1"])
def test_a_url_signed_again_is_the_same_source(url, signature_query):
    assert urls.redact_url(url + ("&" if "?" in url else "?") + signature_query.format("s3cr3t")) == url


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        (f"{FILE}?token=s3cr3t", FILE),
        (f"{FILE}?key=SG.s3cr3t.s3cr3t", FILE),
        (f"{FILE}#access_token=s3cr3t", FILE),
        ("https://host/get?id=1&token=s3cr3t", "https://host/get?id=1"),
        ("https://me:s3cr3t@host/data/a.parquet", FILE),
        ("https://me:s3c@r3t@host/data/a.parquet", FILE),
        ("https://me:s3c/r3t@host/data/a.parquet", FILE),
        ("https://s3cr3t@host/data/a.parquet", FILE),
        ("sftp://me:s3cr3t@host/a.jsonl", "sftp://me@host/a.jsonl"),
        ("zip://a.jsonl::https://me:s3cr3t@host/b.zip?sig=s3cr3t", "zip://a.jsonl::https://host/b.zip"),
    ],
)
def test_secrets_are_redacted(url, expected):
    assert urls.redact_url(url) == expected
    assert "s3cr3t" not in urls.redact_text(f'cannot open "{url}" now')


@pytest.mark.parametrize(
    "url_template",
    [
        "https://host/get?id={}",
        "https://host/get?key={}",
        "https://host/get.php?format=parquet&file_key={}",
        "https://host/get?key=data/{}.parquet",
        "https://host/get?token={}",
        f"{FILE}?tokenizer={{}}",
        f"{FILE}?max_tokens={{}}",
        f"{FILE}?policy={{}}",
        f"{FILE}?versionId={{}}&X-Amz-Signature=x",
        "https://host:8080/{}@main/a.jsonl",
        "abfs://{}@account.dfs.core.windows.net/a.parquet",
        "sftp://{}:password@host/a.jsonl",
        "s3://bucket/what?token={}",
        "hf://datasets/owner/name@{}/a.parquet",
    ],
)
def test_distinct_sources_remain_distinct_after_redaction(url_template):
    first, second = (urls.redact_url(url_template.format(value)) for value in ("one", "two"))
    assert first != second
    assert urls.redact_url(first) == first


@pytest.mark.parametrize("name", ["key", "token"])
def test_ambiguous_parameter_is_replaced_by_digest(name):
    assert "s3cr3t" not in urls.redact_url(f"https://host/get?{name}=s3cr3t")


def test_an_origin_is_a_scheme_a_host_and_a_port():
    assert urls.get_origin("HTTPS://me:s3cr3t@Host:443/a?b") == urls.get_origin("https://host") == "https://host"
    for other in ("http://host", "https://host:80", "https://a.host", "https://other\\@host/", "https://host@other/"):
        assert urls.get_origin(other) != "https://host"
