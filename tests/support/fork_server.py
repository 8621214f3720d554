"""Start workers and commands as forks of a process that has the package imported, which saves 0.5 s for each."""

import multiprocessing
import multiprocessing.forkserver
import os
import subprocess
import sys
import tempfile
from functools import cache
from multiprocessing.reduction import DupFd
from unittest.mock import patch

from zephon_prep.engines import processes

PRELOADED_MODULES = [__name__, "zephon_prep.cli.main", "zephon_prep.operations.build", "pyarrow.parquet"]


@cache
def _start_server():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED_MODULES)
    with patch.dict(os.environ, processes.WORKER_ENVIRONMENT):
        multiprocessing.forkserver.ensure_running()
    return context


class _Descriptor(int):
    def __reduce__(self):
        return _detach_descriptor, (DupFd(int(self)),)


def _detach_descriptor(duplicate):
    return duplicate.detach()


def _start_process(function, argument, stdout, stderr, cwd=None):
    os.umask(umask := os.umask(0o022))
    state = (dict(os.environ), umask, cwd or os.getcwd(), _Descriptor(stdout), _Descriptor(stderr))
    process = _start_server().Process(target=_run_with_state, args=(function, argument, *state))
    process.start()
    return process


def _run_with_state(function, argument, environment, umask, cwd, stdout, stderr):
    os.environ.clear()
    os.environ.update(environment)
    os.umask(umask)
    os.chdir(cwd)
    os.dup2(stdout, 1)
    os.dup2(stderr, 2)
    sys.exit(function(argument))


def start_worker(connection):
    """Replaces `processes._spawn_worker`."""
    process = _start_process(processes._run_forked_worker, connection, 2, 2)

    def kill_process():
        process.kill()
        process.join()
        return process.exitcode

    return kill_process


def _run_main(arguments):
    from zephon_prep.cli.main import main

    sys.path[0] = os.getcwd()  # as `python -m` does
    sys.argv[1:] = arguments
    main()


def run_command(arguments, cwd=None):
    """Run `zephon-prep` with `arguments`, and return what `subprocess.run` would."""
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        process = _start_process(_run_main, arguments, stdout.fileno(), stderr.fileno(), cwd)
        try:
            process.join()
        finally:
            process.kill()
        stdout.seek(0)
        stderr.seek(0)
        return subprocess.CompletedProcess(arguments, process.exitcode, stdout.read(), stderr.read())
