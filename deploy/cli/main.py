"""The `eyrie` command. Heavy libraries are imported only once the arguments have passed."""

import argparse
import re
import sys
import time
from collections.abc import Sequence
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import yaml
from setproctitle import setproctitle

from eyrie.cluster.errors import EyrieError, SettingsError, StartupError
from eyrie.cluster.setting_names import with_field_names
from eyrie.cluster.setting_values import is_jinja
from eyrie.cluster.settings import DEFAULT_URL, KEY_VARIABLE, NO_DRAFTER, Settings, is_setting
from eyrie.cluster.vllm_flags import SYNONYMS, VLLM_FLAGS, as_flag
from eyrie.deploy.cli.batch.flags import BatchFlags, add_batch_flags
from eyrie.deploy.cli.command_parser import CommandParser
from eyrie.models.errors import CheckpointError
from eyrie.models.training.recipe import Recipe

# vLLM's short flags, and an abbreviation that its recipes use.
_SHORT_FLAGS = {
    "tensor_parallel_size": ["-tp", "--tensor-parallel"],
    "pipeline_parallel_size": ["-pp"],
    "num_replicas": ["-dp"],
    "enable_expert_parallel": ["-ep"],
    "compilation_config": ["-cc", "-O"],
}


def main(arguments: Sequence[str] | None = None) -> int:
    options = vars(_parser().parse_args(arguments))
    if key := options.get("api_key"):  # every user of the machine can read a command line
        setproctitle(" ".join(["eyrie", *sys.argv[1:]]).replace(key, "..."))
    try:
        return options.pop("run")(options) or 0
    except (EyrieError, CheckpointError, OSError) as error:
        for fault in error.faults if isinstance(error, SettingsError) else [str(error)]:
            print("eyrie: error:", *fault.split(), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _serve(options: dict[str, Any]) -> None:
    from eyrie.deploy.cli.serve import run_server

    run_server(_gather_settings(options))


def _deploy(options: dict[str, Any]) -> None:
    from eyrie.deploy.cli.serve import run_deploy

    num_nodes = options.pop("wait_for_nodes", 1)
    run_deploy(_gather_settings(options), num_nodes)


def _chat(options: dict[str, Any]) -> int:
    from eyrie.deploy.cli.chat.session import run_chat

    return run_chat(**options)


def _status(options: dict[str, Any]) -> int:
    from eyrie.deploy.cli.status import run_status

    return run_status(**options)


def _run_batch(options: dict[str, Any]) -> int:
    from eyrie.deploy.cli.batch.command import run_batch

    flags = BatchFlags.take_from(options)
    return run_batch(flags, _gather_settings(options) if options else None)


def _gather_settings(options: dict[str, Any]) -> Settings:
    values = _with_config(options)
    settings = Settings.parse(values)
    if values.get("trust_remote_code"):
        print(
            "eyrie: note: --trust-remote-code has no effect: no checkpoint's code is run",
            file=sys.stderr,
        )
    return settings


def _find_faults(options: dict[str, Any]) -> list[str]:
    try:
        Settings.parse(
            _with_config({k: v for k, v in options.items() if is_setting(k) or k == "config"})
        )
    except StartupError as error:
        return error.faults if isinstance(error, SettingsError) else [" ".join(str(error).split())]
    return []


def _with_config(options: dict[str, Any]) -> dict[str, Any]:
    """Flags come last, so that they override the file however either spells a setting."""
    from_file = _read_config(options.pop("config")) if "config" in options else {}
    return {key: value for key, value in from_file.items() if key not in options} | options


def _train_drafter(options: dict[str, Any]) -> None:
    started = time.monotonic()
    shared = {name: options.pop(name) for name in Settings.model_fields if name in options}
    settings = Settings.parse(shared | {"drafter": NO_DRAFTER})

    from eyrie.deploy.cli.train.command import TrainingRun, train_drafter

    train_drafter(settings, TrainingRun(started=started, **options))


def _read_config(path: Path) -> dict[str, Any]:
    try:
        values = yaml.safe_load(path.read_bytes()) or {}
    except (OSError, yaml.YAMLError) as error:
        raise StartupError(f"cannot read --config {path}: {error}") from None
    if not isinstance(values, dict):
        raise StartupError(f"--config {path} must map the names of settings to their values")
    values = with_field_names(values)
    template = values.get("chat_template")
    if isinstance(template, str) and not is_jinja(template) and (path.parent / template).is_file():
        values["chat_template"] = path.parent / template
    return values


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="eyrie", description="Serve vision-language models.")
    parser.add_argument(
        "--version", action="version", version=f"eyrie {metadata.version('eyrie-serve')}"
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND", parser_class=CommandParser)

    def command(name: str, summary: str) -> CommandParser:
        # No abbreviations: a script that used one would break when a similar flag is added.
        return commands.add_parser(
            name,
            help=summary,
            description=summary,
            allow_abbrev=False,
            argument_default=argparse.SUPPRESS,
        )

    serve = command("serve", "Serve a model behind an OpenAI-compatible endpoint.")
    serve.set_defaults(run=_serve)
    _add_every_setting(serve)

    deploy = command(
        "deploy", "Deploy on a running Ray cluster, or redeploy, and leave it serving."
    )
    deploy.set_defaults(run=_deploy)
    deploy.add_argument(
        "--wait-for-nodes", type=count, metavar="N", help="first wait until the cluster has N nodes"
    )
    _add_every_setting(deploy)

    chat = command("chat", "Chat with a running server, in the terminal.")
    chat.set_defaults(run=_chat)
    _add_chat_flags(chat)

    status = command("status", "Show a running server's workers, queues, caches and speculation.")
    status.set_defaults(run=_status)
    _add_server_flags(status)

    batch = command("run-batch", "Answer a file of requests, or ask about each file of a folder.")
    batch.set_defaults(run=_run_batch)
    add_batch_flags(batch)
    _add_every_setting(batch)

    train = command("train-drafter", "Train an Eagle-3 drafter on a model's own completions.")
    train.set_defaults(run=_train_drafter)
    _add_training_flags(train)
    return parser


def _add_server_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--url", default=DEFAULT_URL, help=f"the server (default: {DEFAULT_URL})")
    parser.add_argument(
        "--api-key", metavar="KEY", help=f"the server's API key (default: ${KEY_VARIABLE})"
    )


def _with_kind(kind: str, source: str) -> tuple[str, str]:
    return kind, source


def _add_chat_flags(chat: argparse.ArgumentParser) -> None:
    _add_server_flags(chat)
    chat.add_argument("--system-prompt", metavar="TEXT", help="instructions for the model")
    for kind, what in ("image", "an image"), ("file", "a PDF or a text file"), ("video", "a clip"):
        chat.add_argument(
            f"--{kind}",
            dest="attachments",
            action="append",
            type=partial(_with_kind, kind),
            metavar=kind.upper(),
            help=f"the path or URL of {what}, sent with the first message; may be repeated",
        )
    chat.add_argument(
        "-q", "--quick", metavar="MESSAGE", help="print the reply to this message, and exit"
    )


def _add_training_flags(train: argparse.ArgumentParser) -> None:
    train.add_argument("model", metavar="MODEL", help="the target, by hub name or folder")
    train.add_argument(
        "--data",
        type=Path,
        help="a folder of images, or a JSON file of conversations (default: built-in text chats)",
    )
    train.add_argument("--out", type=Path, required=True, help="a folder for the drafter")
    train.add_argument(
        "--time-budget", type=duration, metavar="TIME", help="end within this: 90s, 20m, 1h30m"
    )
    train.add_argument(
        "--init-from", metavar="DRAFTER", help="an Eagle-3 drafter to continue, or 'bundled'"
    )
    for flag, name, default, summary in (
        ("--questions", "per_image", 6, "questions for each image"),
        ("--max-tokens", "max_tokens", 160, "the most tokens in a completion"),
        ("--epochs", "epochs", Recipe.epochs, "the most passes over the completions"),
    ):
        summary += f" (default: {default})"
        train.add_argument(flag, dest=name, type=count, default=default, metavar="N", help=summary)
    _add_setting(train, "mm_processor_kwargs")
    _add_setting(train, "image_links")


def _add_every_setting(parser: CommandParser) -> None:
    parser.add_argument("model", nargs="?", action=_Model, metavar="MODEL", help=_help("model"))
    parser.add_argument("--model", action=_Model, help="MODEL, as a flag")
    for name in Settings.model_fields:
        if name != "model":
            _add_setting(parser, name)
    parser.add_argument("--config", type=Path, metavar="FILE", help="YAML; flags override it")
    for name, flag in VLLM_FLAGS.items():
        action = argparse.BooleanOptionalAction if flag.is_switch else "store"
        parser.add_argument(*_spellings(name), action=action, help=argparse.SUPPRESS)
    parser.epilog = (
        "vLLM's other flags are accepted, or refused with the way out: see docs/vllm.md."
    )
    parser.find_faults = _find_faults


class _Model(argparse.Action):
    def __call__(self, parser: Any, options: Any, name: Any, flag: str | None = None) -> None:
        if vars(options).setdefault("model", name) != name:
            parser.faults.append("two models are named; give MODEL or --model, once")


def _add_setting(parser: argparse.ArgumentParser, name: str) -> None:
    flags = _spellings(name)
    if Settings.model_fields[name].annotation is bool:
        parser.add_argument(*flags, action=argparse.BooleanOptionalAction, help=_help(name))
    elif name == "served_model_name":
        parser.add_argument(*flags, nargs="+", metavar="NAME", help=_help(name))
    elif name == "lora_modules":
        parser.add_argument(
            *flags, nargs="+", action="extend", metavar="NAME=PATH", help=_help(name)
        )
    else:
        parser.add_argument(*flags, metavar="VALUE", help=_help(name))


def _spellings(name: str) -> list[str]:
    synonyms = (theirs for theirs, ours in SYNONYMS.items() if ours == name)
    return [*map(as_flag, (name, *synonyms)), *_SHORT_FLAGS.get(name, ())]


def _help(name: str) -> str:
    field = Settings.model_fields[name]
    default = f" (default: {field.default})" if type(field.default) in (int, float, str) else ""
    return f"{field.description}{default}"


def duration(text: str) -> float:
    """Parse a time to seconds.

    A bare number is refused, since people mean different units by it.
    """
    parts = re.fullmatch(r"(?:([\d.]+)h)?(?:([\d.]+)m)?(?:([\d.]+)s)?", text)
    units = zip(parts.groups("0"), (3600, 60, 1), strict=True) if parts else ()
    if (seconds := sum(float(number) * unit for number, unit in units)) <= 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a time such as 90s, 20m or 1h30m")
    return seconds


def count(text: str) -> int:
    """argparse uses this function's name in its error message: "invalid count value"."""
    if int(text) < 1:
        raise ValueError(text)
    return int(text)
