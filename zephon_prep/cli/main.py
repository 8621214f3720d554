"""The `zephon-prep` command. Exit status: 0 done, 1 failed, 2 usage error, 130 interrupted."""

import gc
import json
import logging
import os
import signal
import sys
from typing import NoReturn

from zephon_prep.cli.arguments import parse_arguments
from zephon_prep.engines.processes import WORKER_ENVIRONMENT
from zephon_prep.errors import PrepError, UsageError, escape_control_characters
from zephon_prep.operations.registry import COMMANDS


def main() -> NoReturn:
    os.environ.update(WORKER_ENVIRONMENT | os.environ)  # before NumPy and Arrow load, since workers may be forks
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # The collector's passes over imported modules and listings free nothing, and cost a tenth of a short run.
    gc.set_threshold(100_000)
    try:
        status = run(sys.argv[1:])
        print(end="", flush=True)
    except BrokenPipeError:  # as with `| head`; Python would raise it again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 128 + signal.SIGPIPE
    gc.freeze()
    sys.exit(status)


def run(arguments: list[str]) -> int:
    as_json = "--json" in arguments
    try:
        command, options = parse_arguments(arguments)
        options.pop("json", None)
        _configure_logging(quiet=bool(options.get("quiet")))
        summary = COMMANDS[command].load_function()(**options).to_dict()
    except PrepError as error:
        print(f"error: {escape_control_characters(str(error))}", file=sys.stderr)
        if as_json:
            print(json.dumps({"error": str(error)}))
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        print("Interrupted. Finished work is kept: run the same command to resume.", file=sys.stderr)
        return 130
    for warning in summary["warnings"]:
        print(f"warning: {escape_control_characters(warning)}", file=sys.stderr)
    from zephon_prep.cli.display.summaries import format_summary  # loads Arrow, which --help does not need

    print(json.dumps(summary) if as_json else escape_control_characters("\n".join(format_summary(command, summary))))
    return 0 if summary.get("ok", True) else int(summary.get("exit_status", 1))


def _configure_logging(quiet: bool) -> None:
    logger = logging.getLogger("zephon_prep")
    logger.setLevel(logging.WARNING if quiet else logging.INFO)
    logger.handlers, logger.propagate = [logging.StreamHandler()], False
