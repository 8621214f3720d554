"""Real servers on loopback, for tests and benchmarks."""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import suppress
from pathlib import Path

import psutil

BIN = Path(sys.executable).parent


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, description, timeout=60):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {description}"
        time.sleep(0.02)
    return result


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def kill_tree(process):
    """End a process that we started, and its descendants."""
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(process.pid)
        for member in [parent, *parent.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()


class S3Server:
    """MinIO where it is on PATH, and otherwise moto's server."""

    def __init__(self, directory):
        self.directory, self.port = directory, find_free_port()
        self.is_minio = shutil.which("minio") is not None
        self.endpoint = f"http://127.0.0.1:{self.port}"
        self.key, self.secret = "test-access-key", "test-secret-3f9a71c2"
        self.environment = {
            "AWS_ACCESS_KEY_ID": self.key,
            "AWS_SECRET_ACCESS_KEY": self.secret,
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_DEFAULT_REGION": "us-east-1",
        }

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exception):
        self.kill()

    def start(self):
        command = [BIN / "moto_server", "-H", "127.0.0.1", "-p", str(self.port)]
        if self.is_minio:
            command = ["minio", "server", self.directory, "--address", f"127.0.0.1:{self.port}"]
        settings = {
            "MINIO_ROOT_USER": self.key,
            "MINIO_ROOT_PASSWORD": self.secret,
            "MINIO_BROWSER": "off",
            "MINIO_UPDATE": "off",
        }
        self.process = subprocess.Popen(
            command, env=os.environ | settings, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        wait_until(lambda: is_listening(self.port), "the S3 server")
        self.client().list_buckets()

    def kill(self):
        kill_tree(self.process)

    def client(self):
        import boto3
        from botocore.config import Config

        return boto3.client(
            "s3",
            endpoint_url=self.endpoint,
            aws_access_key_id=self.key,
            aws_secret_access_key=self.secret,
            region_name="us-east-1",
            config=Config(retries={"max_attempts": 10}, signature_version="s3v4"),
        )

    def new_bucket(self):
        name = f"bucket-{uuid.uuid4().hex[:12]}"
        self.client().create_bucket(Bucket=name)
        return f"s3://{name}"


class RayHead:
    """A cluster from `ray start`: one node with 2 CPUs, or a head with none and an autoscaler that adds 1-CPU nodes."""

    def __init__(self, dashboard=True, max_worker_nodes=0):
        port, client_port, self.dashboard_port = find_free_port(), find_free_port(), find_free_port()
        self.client_address = f"ray://127.0.0.1:{client_port}"
        self.address, self.dashboard = f"127.0.0.1:{port}", f"http://127.0.0.1:{self.dashboard_port}"
        self.directory = Path(tempfile.mkdtemp(prefix="zp-ray-"))  # short: Ray puts sockets in it
        self.command = [
            *(BIN / "ray", "start", "--head", "--block", "--disable-usage-stats", "--node-ip-address=127.0.0.1"),
            *(f"--port={port}", f"--dashboard-port={self.dashboard_port}", f"--include-dashboard={dashboard}"),
            *(f"--dashboard-agent-listen-port={find_free_port()}", f"--ray-client-server-port={client_port}"),
            *("--min-worker-port=0", "--max-worker-port=0"),
            *("--object-store-memory=100000000", f"--temp-dir={self.directory}"),
            f"--num-cpus={0 if max_worker_nodes else 2}",
        ]
        self.environment = {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}", "PYTHONUNBUFFERED": "1"}
        self.environment["GRPC_ENABLE_FORK_SUPPORT"] = "0"  # the ray:// proxy forks while gRPC's threads run
        if max_worker_nodes:
            self._configure_autoscaler(max_worker_nodes)

    def _configure_autoscaler(self, max_worker_nodes):
        """Use Ray's local node provider directly: its AutoscalingCluster helper stops every Ray on the machine."""
        provider = {"type": "fake_multinode", "gcs_address": self.address, "use_node_id_as_ip": True}
        worker_resources = {"CPU": 1, "object_store_memory": 100_000_000}
        config = {
            "cluster_name": "test",
            "max_workers": max_worker_nodes,
            "idle_timeout_minutes": 10,
            "provider": provider | {"disable_node_updaters": True, "disable_launch_config_check": True},
            "head_node_type": "ray.head.default",
            "available_node_types": {
                "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
                "worker": {"resources": worker_resources, "node_config": {}, "max_workers": max_worker_nodes},
            },
            **{key: {} for key in ("auth", "docker", "file_mounts")},
            **{key: [] for key in ("cluster_synced_files", "worker_setup_commands", "worker_start_ray_commands")},
        }
        (self.directory / "autoscaler.json").write_text(json.dumps(config))
        self.command.append(f"--autoscaling-config={self.directory / 'autoscaler.json'}")
        self.environment |= {"RAY_FAKE_CLUSTER": "1", "AUTOSCALER_UPDATE_INTERVAL_S": "1"}
        # The local provider cannot declare a node type's memory. Version 1 learns it from the first node.
        self.environment["RAY_enable_autoscaler_v2"] = "0"

    def __enter__(self):
        log = self.directory / "start.log"
        with log.open("w") as file:
            self.process = subprocess.Popen(self.command, stdout=file, stderr=file, env=os.environ | self.environment)
        wait_until(lambda: "Ray runtime started" in log.read_text() or self.process.poll() is not None, "Ray", 120)
        assert self.process.poll() is None, log.read_text()
        return self

    def __exit__(self, *exception):
        kill_tree(self.process)
        shutil.rmtree(self.directory, ignore_errors=True)
