"""Runs a batch: resume from the output, find or start a server, and send what is left."""

import asyncio
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing

from eyrie.cluster.errors import EyrieError
from eyrie.cluster.settings import DEFAULT_URL, KEY_VARIABLE, Settings
from eyrie.deploy.cli.batch.flags import BatchFlags
from eyrie.deploy.cli.batch.inputs import open_input
from eyrie.deploy.cli.batch.own_server import own_server
from eyrie.deploy.cli.batch.progress import Progress
from eyrie.deploy.cli.batch.requests import BatchRequest, Entry, InvalidRequest
from eyrie.deploy.cli.batch.results import Result, ResultFile
from eyrie.deploy.cli.batch.resume import resume
from eyrie.deploy.cli.batch.sender import Sender, Server
from eyrie.deploy.cli.chat.connection import Connection

SOME_FAILED = 3  # 1 is a run that stopped early, and 2 is argparse's


def run_batch(flags: BatchFlags, settings: Settings | None) -> int:
    """Returns the exit status. With `settings`, the batch starts a server of its own."""
    entries = open_input(flags)
    with ExitStack() as stack:
        output = stack.enter_context(closing(ResultFile(flags.output_file)))
        resumed = resume(entries, output, flags.retry_failed)
        kept = resumed.done + resumed.orphans
        if resumed.orphans:
            notice = f"Keeping {len(resumed.orphans):,} answers whose requests have left the input"
            print(notice, file=sys.stderr)
        server = None
        if len(resumed.done) < resumed.num_entries:
            server = stack.enter_context(own_server(settings)) if settings else _find_server(flags)
            _check_model(server, kept, flags)
        output.keep_only({result.id for result in kept})
        progress = stack.enter_context(closing(Progress(resumed, flags.output_file)))
        if server:
            sending = Sender(server, flags.max_concurrency, flags.retry_timeout).run(
                _load_pending(entries, resumed.done),
                lambda request, reply: progress.count(output.add_reply(request, reply)),
                lambda invalid: progress.count(output.add_invalid(invalid)),
            )
            asyncio.run(sending)
    return SOME_FAILED if progress.num_failed else 0


def _find_server(flags: BatchFlags) -> Server:
    key = (flags.api_key or os.environ.get(KEY_VARIABLE, "")).strip()
    return Server(str(Connection(flags.url or DEFAULT_URL, key)), key)


def _check_model(server: Server, kept: list[Result], flags: BatchFlags) -> None:
    """This is also the first contact, so a wrong URL or key is reported here."""
    served = Connection(server.url, server.api_key).list_models()
    if others := {result.model for result in kept if result.model} - {*served}:
        raise EyrieError(
            f"{flags.output_file} holds answers of {min(others)!r}, but the server has "
            f"{served[0]!r}; give another -o, or serve the model under that name"
        )


def _load_pending(
    entries: Iterable[Entry], done: list[Result]
) -> Iterator[BatchRequest | InvalidRequest]:
    ids = {result.id for result in done}
    custom_ids = {result.custom_id for result in done} - {None}
    for entry in entries:
        if entry.custom_id not in custom_ids and (request := entry.load()).id not in ids:
            yield request
