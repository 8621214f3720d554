import gzip
import json
import os
import re
import shlex
import socket
import subprocess
import sys
from contextlib import suppress
from importlib import metadata, resources
from pathlib import Path

import jsonschema
import kubernetes_validate
import psutil
import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.datasets import make_documents, run_json, write_shard
from tests.support.readers import read_with_loader
from tests.support.servers import find_free_port, is_listening, kill_tree, wait_until
from zephon_prep.cli.arguments import COMMANDS, parse_arguments
from zephon_prep.options.parsing import parse_options

ROOT = Path(__file__).parents[2]
KUBERNETES_VERSION = kubernetes_validate.latest_version()


def load_manifest(name):
    return yaml.safe_load((ROOT / "cluster" / name).read_text())


def parse_command(arguments):
    assert arguments[0] == "zephon-prep"
    command, options = parse_arguments([part.replace("/home/ray", str(ROOT)) for part in arguments[1:]])
    return parse_options(COMMANDS[command].options_model, options)


def forbid_unknown_fields(schema):
    """Kubernetes silently drops an unknown field; make it an error instead."""
    if isinstance(schema, dict):
        extra = {"additionalProperties": False} if "properties" in schema and schema.get("type") == "object" else {}
        return extra | {key: forbid_unknown_fields(value) for key, value in schema.items()}
    return schema


def test_the_cronjob_matches_the_kubernetes_schema():
    cronjob = load_manifest("cronjob.yaml")
    kubernetes_validate.validate(cronjob, KUBERNETES_VERSION, strict=True)
    cronjob["spec"]["jobTemplate"]["spec"]["backofLimit"] = 1
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(cronjob, KUBERNETES_VERSION, strict=True)


def test_the_rayjob_pods_match_the_kubernetes_schema_and_can_scale_out():
    cluster = load_manifest("rayjob.yaml")["spec"]["rayClusterSpec"]
    [workers] = cluster["workerGroupSpecs"]
    for group in (cluster["headGroupSpec"], workers):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "ray"}} | group["template"]
        kubernetes_validate.validate(pod, KUBERNETES_VERSION, strict=True)
    assert cluster["enableInTreeAutoscaling"]
    assert workers["minReplicas"] <= workers["replicas"] < workers["maxReplicas"]


@pytest.mark.skipif("KUBERAY_CRD" not in os.environ, reason="set KUBERAY_CRD to KubeRay's ray.io_rayjobs.yaml[.gz]")
def test_the_rayjob_matches_the_kuberay_crd():
    path = os.environ["KUBERAY_CRD"]
    with (gzip.open if path.endswith(".gz") else open)(path, "rb") as file:
        versions = yaml.load(file, yaml.CSafeLoader)["spec"]["versions"]
    schema = next(version for version in versions if version["name"] == "v1")["schema"]["openAPIV3Schema"]
    job, validator = load_manifest("rayjob.yaml"), jsonschema.Draft7Validator(forbid_unknown_fields(schema))
    validator.validate(job)
    job["spec"]["rayClusterSpec"]["workerGroupSpecs"][0]["maxReplica"] = 1
    assert not validator.is_valid(job)


def test_each_launcher_node_has_a_disk_size_and_a_file_limit():
    launcher = load_manifest("launcher-aws.yaml")
    for node_type in launcher["available_node_types"].values():
        assert node_type["node_config"]["BlockDeviceMappings"][0]["Ebs"]["VolumeSize"] >= 100
    for role in ("head", "worker"):
        assert launcher[f"{role}_start_ray_commands"][-1].startswith("ulimit -n 65536; ray start")


def test_the_launcher_file_matches_the_ray_schema():
    schema = json.loads((resources.files("ray") / "autoscaler" / "ray-schema.json").read_text())
    jsonschema.validate(load_manifest("launcher-aws.yaml"), schema)


def test_commands_versions_and_paths_are_valid():
    job = load_manifest("rayjob.yaml")["spec"]
    assert parse_command(shlex.split(job["entrypoint"])).out.startswith("s3://")
    assert job["rayClusterSpec"]["rayVersion"] == metadata.version("ray")
    [container] = load_manifest("cronjob.yaml")["spec"]["jobTemplate"]["spec"]["template"]["spec"]["containers"]
    assert parse_command(container["command"]).min_age > 0
    copied = re.findall(r"^COPY (.*) \S+$", (ROOT / "cluster" / "Dockerfile").read_text(), re.M)
    assert all((ROOT / name).exists() for names in copied for name in names.split())


def test_the_local_cluster_runs_its_own_jobs_and_stops(data, out, ray_head):
    write_shard(data / "a.jsonl", make_documents(10))
    port = find_free_port()
    script = subprocess.Popen(
        [sys.executable, ROOT / "cluster/local.py", f"--dashboard-port={port}"], stdout=subprocess.PIPE
    )
    try:
        address = re.search(r"http://\S+", script.stdout.readline().decode())[0]
        cluster_address = script.stdout.readline().decode().split()[-1]
        transform = b"import os, pyarrow\nrun = lambda batch: pyarrow.table({'address': [os.environ['RAY_ADDRESS']]})"
        job = ["build", data, "--out", out, "--transform", f"{write_shard(out.parent / 'address.py', transform)}:run"]
        assert run_json("submit", "--address", address, "--", *job, "--engine", "local")["ok"]
        assert read_with_loader(out) == [{"address": cluster_address}] and cluster_address != ray_head.address
        script.terminate()
        assert script.wait(120) == 0
        assert not is_listening(port)
    finally:
        kill_tree(script)


def find_session_processes(session_id):
    processes = []
    for process in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            if os.getsid(process.pid) == session_id and process.status() != psutil.STATUS_ZOMBIE:
                processes.append(process)
    return processes


def test_the_local_cluster_leaves_no_process_when_start_up_fails(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as occupied, (tmp_path / "log").open("w") as log:
        command = [sys.executable, ROOT / "cluster/local.py", f"--dashboard-port={occupied.getsockname()[1]}"]
        script = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
        try:
            wait_until(lambda: len(find_session_processes(script.pid)) > 1, "Ray's first process")
            assert script.wait(180) == 1
            wait_until(lambda: not find_session_processes(script.pid), "Ray's processes to exit", 30)
        finally:
            for process in find_session_processes(script.pid):
                process.kill()


def find_dependencies(name, extras, visited):
    """Add the transitive dependencies of an installed distribution to `visited`, as (name, extras)."""
    for requirement in map(Requirement, metadata.requires(name) or ()):
        key = canonicalize_name(requirement.name), frozenset(requirement.extras)
        applies = not requirement.marker or any(
            requirement.marker.evaluate({"extra": extra}) for extra in ["", *extras]
        )
        if applies and key not in visited:
            visited.add(key)
            find_dependencies(*key, visited)
    return visited


def test_the_image_has_the_pinned_python_and_neither_torch_nor_cuda():
    dockerfile = (ROOT / "cluster" / "Dockerfile").read_text()
    assert f"FROM python:{(ROOT / '.python-version').read_text().strip()}-slim" in dockerfile
    extras = re.search(r"/src\[(.*)]", dockerfile)[1].split(",")
    names = {name for name, _ in find_dependencies("zephon-prep", extras, set())}
    assert {"ray", "s3fs", "tokenizers"} <= names
    assert not [name for name in names if name.startswith(("torch", "nvidia", "cuda"))]
