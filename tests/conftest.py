import atexit
import os
import shutil
import tempfile
from pathlib import Path

import pytest

# Set before Ray, boto or gcsfs is imported: by default they probe cloud metadata addresses.
HOME = Path(tempfile.mkdtemp(prefix="zp-home-"))
atexit.register(shutil.rmtree, HOME, ignore_errors=True)
(HOME / "ray_bootstrap_config.yaml").write_text("{}")
for name in [name for name in os.environ if name.startswith(("AWS_", "RAY_", "GOOGLE_", "HF_TOKEN", "XDG_CACHE_HOME"))]:
    del os.environ[name]
os.environ.update(
    HOME=str(HOME),
    RAY_TMPDIR=str(HOME),  # no test sees what an earlier run of Ray left
    RAY_USAGE_STATS_ENABLED="0",
    RAY_USAGE_STATS_REPORT_URL="http://127.0.0.1:9",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    RAY_ENABLE_UV_RUN_RUNTIME_ENV="0",
    RAY_AUTH_MODE="token",
    RAY_AUTH_TOKEN="token-of-the-test-cluster",
    AWS_EC2_METADATA_DISABLED="true",
    NO_GCE_CHECK="true",
    GCSFS_NO_TELEMETRY="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    MINIO_UPDATE="off",
)

from tests.support import fork_server  # noqa: E402
from tests.support.servers import RayHead, S3Server  # noqa: E402


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark the tests that use the shared cluster or the parameter engine="ray", for `-m "not ray"`."""
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        if "ray_head" in item.fixturenames or parameters.get("engine") == "ray":
            item.add_marker(pytest.mark.ray)


@pytest.fixture(autouse=True)
def fork_workers(request, monkeypatch):
    """pytest has threads, so the product would start an interpreter for each worker."""
    if not request.node.get_closest_marker("spawns_workers"):
        monkeypatch.setattr("zephon_prep.engines.processes._spawn_worker", fork_server.start_worker)


@pytest.fixture
def data(tmp_path):
    (tmp_path / "data").mkdir()
    return tmp_path / "data"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture(scope="session")
def ray_head():
    with RayHead() as head:
        yield head


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    with S3Server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def bucket(s3_server, monkeypatch):
    """The URL of a new bucket, with the server's address and credentials in the usual environment."""
    for name, value in s3_server.environment.items():
        monkeypatch.setenv(name, value)
    return s3_server.new_bucket()
