"""The chat's history, and the loop that reads the user's lines."""

import os
import sys
from collections.abc import Iterable, Sequence
from contextlib import closing
from typing import Any

from eyrie.cluster.errors import EyrieError, suggest
from eyrie.cluster.settings import KEY_VARIABLE
from eyrie.deploy.chat.conversation import MediaKind
from eyrie.deploy.cli.chat.attachments import attach, unquoted
from eyrie.deploy.cli.chat.connection import Connection, Message
from eyrie.deploy.cli.chat.keyboard import ATTACH, CLEAR, piped_lines, typed_lines
from eyrie.deploy.cli.chat.screen import Screen
from eyrie.deploy.cli.chat.speed import SpeedMeter

_HELP = (
    f"/image, /file (a PDF) or /video attaches a PATH or URL, and {CLEAR} starts afresh.\n"
    "Ctrl-C stops an answer, and Ctrl-D leaves.\n"
)
_REFUSED_AS_IT_STANDS = (400, 413)


def run_chat(
    url: str,
    api_key: str | None = None,
    system_prompt: str | None = None,
    attachments: Sequence[tuple[MediaKind, str]] = (),
    quick: str | None = None,
) -> int:
    """Returns the exit status."""
    screen = Screen()
    try:
        server = Connection(url, api_key or os.environ.get(KEY_VARIABLE))
        chat = Chat(server, screen, system_prompt, attachments)
        if quick is not None:
            chat.say(quick)
        elif sys.stdin.isatty():
            screen.note(f"Chatting with {chat.model} at {server}\n{_HELP}")
            _converse(chat, screen, typed_lines())
        else:
            return _follow_script(chat, screen, piped_lines())
    except EyrieError as error:
        screen.error(str(error))
        return 1
    except BrokenPipeError:  # the reader has had enough, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes on leaving
    return 0


class Chat:
    def __init__(
        self,
        server: Connection,
        screen: Screen,
        system_prompt: str | None,
        attachments: Sequence[tuple[MediaKind, str]],
    ) -> None:
        self._server, self._screen = server, screen
        self._opening = [{"role": "system", "content": system_prompt}] if system_prompt else []
        self._history: list[Message] = []
        self._attached = [attach(*each) for each in attachments]  # for the next message
        self.model = server.find_model()

    def handle_line(self, line: str) -> None:
        """A line that only resembles a command, as a path does, is a message."""
        if not (line := line.strip()):
            return
        word, _, rest = line.partition(" ")
        if word in ATTACH:
            self._attach(word, rest.strip())
        elif line == CLEAR:
            self._history, self._attached = [], []
            self._screen.note("The conversation starts afresh.\n")
        elif word.rfind("/") == 0 and (hint := suggest(word, {*ATTACH, CLEAR} - {word})):
            raise EyrieError(f"{word} is not a command{hint}")
        else:
            self.say(line)

    def say(self, text: str) -> None:
        """A message joins the history once any of its reply is seen, however that ends."""
        parts = [*self._attached, {"type": "text", "text": text}]
        message: dict[str, Any] = {"role": "user", "content": parts if self._attached else text}
        messages, reply, speed = [*self._opening, *self._history, message], "", SpeedMeter()
        is_whole = False
        try:
            with closing(self._server.ask(self.model, messages)) as chunks:
                for chunk in chunks:
                    reply += chunk.text
                    speed.observe(chunk)
                    self._screen.reasoning(chunk.reasoning)
                    self._screen.answer(chunk.text)
            is_whole = True
        except EyrieError as error:
            if self._attached and error.status in _REFUSED_AS_IT_STANDS:
                self._attached = []  # they may be the cause, and would fail every later message
                raise EyrieError(f"{error} (this message's attachments are dropped)") from None
            if self._history and error.status in _REFUSED_AS_IT_STANDS:
                raise EyrieError(f"{error} ({CLEAR} starts afresh)") from None
            raise
        finally:
            if reply or is_whole:
                self._history += message, {"role": "assistant", "content": reply.strip()}
                self._attached = []
            self._screen.end_passage()
        self._screen.note(f"{speed}\n")

    def _attach(self, command: str, typed: str) -> None:
        if not typed:
            raise EyrieError(f"{command} needs a path or a URL")
        self._attached.append(attach(ATTACH[command], unquoted(typed)))
        self._screen.note(f"Attached to your next message: {len(self._attached)}\n")


def _converse(chat: Chat, screen: Screen, lines: Iterable[str]) -> None:
    for line in lines:
        try:
            chat.handle_line(line)
        except EyrieError as error:
            screen.error(str(error))
        except KeyboardInterrupt:
            screen.note("Stopped.\n")


def _follow_script(chat: Chat, screen: Screen, lines: Iterable[str]) -> int:
    status = 0
    for line in lines:
        try:
            chat.handle_line(line)
        except EyrieError as error:
            screen.error(str(error))
            status = 1
    return status
