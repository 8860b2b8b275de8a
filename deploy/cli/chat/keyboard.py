"""Reads the user's messages, typed with line editing or piped in."""

import glob
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import suppress

from eyrie.deploy.chat.conversation import MediaKind

ATTACH: dict[str, MediaKind] = {"/image": "image", "/file": "file", "/video": "video"}
CLEAR = "/clear"
_PROMPT = "> "


def piped_lines() -> Iterator[str]:
    return (line.decode("utf-8-sig", "replace") for line in sys.stdin.buffer)


def typed_lines() -> Iterator[str]:
    """Ctrl-C discards the current line, and Ctrl-D ends the input."""
    # Python leaves SIGINT ignored if it starts so, as under a script's background job.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    _enable_editing()
    while True:
        try:
            yield _ask()
        except KeyboardInterrupt:
            print(file=sys.stderr)
        except UnicodeDecodeError:  # as when a backspace took only part of a character
            print("That line is not valid text; type it again.", file=sys.stderr)
        except EOFError:
            print(file=sys.stderr)
            return


def _ask() -> str:
    if sys.stdout.isatty():
        return input(_PROMPT)
    print(_PROMPT, end="", file=sys.stderr, flush=True)  # `input` would put it among the answers
    return input()


def _enable_editing() -> None:
    with suppress(ImportError):  # some builds of Python lack it
        import readline

        readline.set_completer_delims("")
        readline.set_completer(lambda line, number: [*_complete(line), None][number])
        if "libedit" in (readline.__doc__ or ""):
            readline.parse_and_bind("bind ^I rl_complete")
        else:
            readline.parse_and_bind("tab: complete")
            readline.parse_and_bind("set enable-bracketed-paste on")  # a paste is one message


def _complete(line: str) -> list[str]:
    command, space, begun = line.partition(" ")
    if not space:
        commands = *(f"{each} " for each in ATTACH), CLEAR
        return [each for each in commands if line and each.startswith(line)]
    if command not in ATTACH:
        return []
    # These keep the text as it was typed, where pathlib would drop a "./" or a final slash.
    paths = sorted(glob.glob(glob.escape(os.path.expanduser(begun)) + "*"))  # noqa: PTH111, PTH207
    return [f"{command} {path}{'/' * os.path.isdir(path)}" for path in paths]  # noqa: PTH112
