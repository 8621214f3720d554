"""`submit`: run another command as a Ray job."""

import json
import os
import re
import shlex
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from zephon_prep.errors import UsageError, escape_control_characters, format_list, quote_name
from zephon_prep.operations.registry import COMMANDS
from zephon_prep.operations.submit.bundle import JOB_FILE, Bundle
from zephon_prep.operations.submit.job_client import JobClient
from zephon_prep.operations.summary import Summary
from zephon_prep.options.parsing import merge_job_file, parse_options
from zephon_prep.options.submit import SubmitOptions, reject_secrets
from zephon_prep.storage import Storage, urls

_ANSI_COLOR = re.compile(r"\x1b\[[0-9;]*m")
_CHECK_SCRIPT = "_check_directory.sh"


class SubmitSummary(Summary, kw_only=True):
    operation = "submit"
    job_id: str
    address: str
    command: str
    status: str = "SUBMITTED"  # or SUCCEEDED, FAILED, STOPPED
    ok: bool = True
    exit_status: int = 0
    message: str | None = None  # Ray's, for a job that failed without printing a summary
    result: dict[str, Any] | None = None  # the command's own summary


def submit(command: str, options: Mapping[str, Any], **settings: Any) -> SubmitSummary:
    """Run `command` with `options` on a cluster: `submit("build", {"job": "web.yaml"}, address="http://head:8265")`.

    The settings are the options of `zephon-prep submit`. A failed job raises no exception: check `ok`.
    """
    submit_options, job = parse_options(SubmitOptions, settings), merge_job_file(options)
    if command not in COMMANDS or command == SubmitSummary.operation:
        raise UsageError(f"{quote_name(command)} is not a command that can be submitted.")
    parse_options(COMMANDS[command].options_model, job)  # reject invalid options before anything is uploaded
    requirements_path = submit_options.requirements and urls.make_absolute(submit_options.requirements)
    packages = Storage().read(requirements_path).decode("utf-8-sig").splitlines() if requirements_path else []
    reject_secrets(job, submit_options.env, packages)
    with tempfile.TemporaryDirectory() as working_directory:
        bundle = Bundle(Path(working_directory))
        bundle.pack(job)
        # The options are in the job file, so no shell interprets them.
        entrypoint = f"python -m zephon_prep {command} --job {JOB_FILE}{'' if submit_options.no_wait else ' --json'}"
        if bundle.relative_paths:
            # In a file, since Ray copies the entrypoint to the log, where a successful job would show the message.
            Path(working_directory, _CHECK_SCRIPT).write_text(_create_check_script(bundle.relative_paths[0]))
            entrypoint = f"sh {_CHECK_SCRIPT} && {entrypoint}"
        runtime_env: dict[str, Any] = {"working_dir": working_directory, "env_vars": submit_options.env}
        if requirements_path:
            runtime_env["pip"] = requirements_path
        client = JobClient(str(submit_options.address))
        job_id = client.submit_job(entrypoint, runtime_env)
    summary = SubmitSummary(job_id=job_id, address=client.address, command=command)
    if bundle.uploaded_paths:
        summary.warnings.append(
            "these files are uploaded for this job only, so `reindex` will not find them. To update the output, "
            "submit the same command again, or keep them in a bucket:" + format_list(bundle.uploaded_paths)
        )
    if not submit_options.no_wait:
        _wait_for_job(client, summary, submit_options.quiet)
    return summary


def _create_check_script(relative_path: str) -> str:
    """Return a shell script that fails unless the current working directory exists where it runs."""
    message = (
        f"error: {relative_path} is relative to {os.getcwd()}, which does not exist on the cluster. "
        "Use s3:// or gs://, or a path that is mounted on every node."
    )
    return f"test -d {shlex.quote(os.getcwd())} || {{ printf '%s\\n' {shlex.quote(message)}; exit 1; }}\n"


def _wait_for_job(client: JobClient, summary: SubmitSummary, quiet: bool) -> None:
    """Relay the job's log to stderr, and record its result in `summary`."""
    buffered_lines: list[str] = []

    def handle_line(line: str) -> None:
        if line.startswith('{"'):
            with suppress(ValueError):
                if (fields := json.loads(line)).keys() & {"warnings", "error"}:
                    summary.result = fields
                    return
        line = escape_control_characters(_ANSI_COLOR.sub("", line).expandtabs())
        if quiet:
            buffered_lines.append(line)
        else:
            print(line, file=sys.stderr, flush=True)

    handle_line(f"Submitted {summary.job_id} to {summary.address}.")
    try:
        details = client.follow_job(summary.job_id, handle_line)
    except KeyboardInterrupt:
        client.stop_job(summary.job_id)
        raise
    summary.status = details.status.value
    summary.ok = summary.status == "SUCCEEDED"
    if not summary.ok:
        status = details.driver_exit_code or 1
        summary.exit_status = 128 - status if status < 0 else status  # as a shell reports a signal
        if summary.result is None:
            summary.message = (details.message or "").partition(", last available logs")[0]
            if "ModuleNotFoundError" in (details.message or ""):
                summary.message += ". A package is missing on the nodes: add it to their image, or pass --requirements."
        print(*buffered_lines, sep="\n", end="\n" * bool(buffered_lines), file=sys.stderr)
