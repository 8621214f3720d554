"""Parse the command line, with flags derived from the options models."""

import argparse
import typing
from functools import partial
from typing import Any, NoReturn

import msgspec

from zephon_prep import __version__
from zephon_prep.errors import UsageError, quote_name, suggest_name
from zephon_prep.operations.registry import COMMANDS
from zephon_prep.options.models import Topic
from zephon_prep.options.parsing import get_flag, get_option, split_names

_SQL_OPERATORS = frozenset(["=", "==", "!=", "<>", "<", "<=", ">", ">="])


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `{self.prog} --help`.")


def parse_arguments(arguments: list[str]) -> tuple[str, dict[str, Any]]:
    """Return the command and its options. Defaults are omitted, so that they do not override a job file."""
    root_parser = _Parser(
        prog="zephon-prep", description="Prepare training data: convert, fetch, index and verify datasets."
    )
    root_parser.add_argument("--version", action="version", version=f"zephon-prep {__version__}")
    commands = root_parser.add_subparsers(metavar="COMMAND", required=True)
    parsers = {
        name: commands.add_parser(name, help=command.help, description=command.help, allow_abbrev=False)
        for name, command in COMMANDS.items()
    }
    if not arguments or arguments[0] not in COMMANDS:
        if arguments and not arguments[0].startswith("-"):
            raise UsageError(f"unknown command {quote_name(arguments[0])}.{suggest_name(arguments[0], COMMANDS)}")
        root_parser.parse_args(arguments)
    name, submitted_arguments = arguments[0], []
    if name == "submit" and "--" in arguments:
        arguments, submitted_arguments = arguments[: arguments.index("--")], arguments[arguments.index("--") + 1 :]
    flags = _add_flags(parsers[name], COMMANDS[name].options_model)
    parsed, unknown = parsers[name].parse_known_intermixed_args(arguments[1:])
    if name == "submit":
        if not submitted_arguments:
            raise UsageError("put the command after --, as in `zephon-prep submit --address URL -- build ...`.")
        parsed.command, parsed.options = parse_arguments(submitted_arguments)
        parsed.options.pop("json", None)
    if unknown:
        flag = unknown[0].partition("=")[0]
        if name == "reindex" and flag in _add_flags(_Parser(), COMMANDS["build"].options_model):
            raise UsageError(f"`reindex` repeats the stored options, and takes no {flag}. To change one, run `build`.")
        raise UsageError(f"unknown option {quote_name(flag)}.{suggest_name(flag, flags)}")
    options = {key: value for key, value in vars(parsed).items() if value not in (None, [])}
    if "where" in options and _SQL_OPERATORS.intersection(options.get("sources", ())):
        raise UsageError("the shell split a condition into several arguments. Quote it, as in --where 'id >= 10'.")
    for key in ("set", "drop"):  # where the last value must not replace an earlier one
        fields = [field for field, _ in options.get(key, ())]
        for field in (field for field in fields if fields.count(field) > 1):
            raise UsageError(f"--{key} names {quote_name(field)} twice. Combine the two values into one.")
    return name, {
        key: dict(value) if isinstance(value, list) and isinstance(value[0], tuple) else value
        for key, value in options.items()
    }


def _add_flags(parser: argparse.ArgumentParser, model: type[msgspec.Struct]) -> list[str]:
    groups = {topic: parser if topic is Topic.GENERAL else parser.add_argument_group(topic) for topic in Topic}
    flags = ["--job", "--json"]
    for field in sorted(msgspec.structs.fields(model), key=lambda field: not field.required):
        option, flag, value_type = get_option(field), get_flag(field), typing.get_args(field.type)[0]
        default = "" if field.default in (None, False, msgspec.NODEFAULT) else f" (default: {field.default})"
        settings: dict[str, Any] = {"help": option.help + default, "default": None}
        if value_type is bool:
            settings["action"] = "store_true"
        else:
            settings["metavar"] = option.metavar
        if typing.get_origin(value_type) is dict:
            settings |= {"action": "append", "type": partial(_parse_pair, metavar=option.metavar)}
        elif option.is_comma_separated:
            settings |= {"action": "extend", "type": split_names}
        elif option.is_repeatable or (typing.get_origin(value_type) is list and flag):
            settings["action"] = "append"
        if flag:
            groups[option.topic].add_argument(flag, dest=field.name, **settings)
            flags.append(flag)
        else:
            parser.add_argument(field.name, nargs="*" if typing.get_origin(value_type) is list else "?", **settings)
    parser.add_argument("--job", metavar="FILE.yaml", help="take options from a file; flags override it")
    parser.add_argument("--json", action="store_true", default=None, help="print the summary as one JSON object")
    return flags


def _parse_pair(text: str, metavar: str | None) -> tuple[str, str]:
    key, separator, value = text.partition("=")
    if not separator:
        raise argparse.ArgumentTypeError(f"expected {metavar}")  # the text may be a secret
    return key, value
