"""Decides which results of earlier runs still stand."""

from collections.abc import Iterable
from dataclasses import dataclass

from tqdm import tqdm

from eyrie.cluster.errors import EyrieError
from eyrie.deploy.cli.batch.requests import Entry
from eyrie.deploy.cli.batch.results import Result, ResultFile


@dataclass(frozen=True)
class Resumed:
    num_entries: int
    done: list[Result]  # of entries that need not run again
    orphans: list[Result]  # answers to requests that have left the input


def resume(entries: Iterable[Entry], output: ResultFile, retry_failed: bool) -> Resumed:
    """Nothing is written. A failure may be dropped later, but an answer never is."""
    results = {result.id: result for result in output.read()}
    recorded = {result.custom_id for result in results.values()}
    answers = {result.custom_id: result for result in results.values() if not result.error}
    num_entries, matched, changed = 0, [], []
    for entry in tqdm(entries, "Reading the input", unit="", delay=2, leave=False, disable=None):
        num_entries += 1
        if entry.custom_id in recorded:
            answer = answers.pop(entry.custom_id, None)
            if result := results.get(entry.load().id):
                matched.append(result)
            elif answer:
                changed.append(entry.custom_id)
    if changed:
        raise EyrieError(
            f"{len(changed)} of the requests answered in {output.path} have changed since, first "
            f"{changed[0]!r:.200}; give another -o, or delete their lines to run them again"
        )
    if answers and not any(result.custom_id is not None for result in matched):
        raise EyrieError(f"{output.path} holds the results of another input; give another -o")
    done = [result for result in matched if _stands(result, retry_failed)]
    return Resumed(num_entries, done, list(answers.values()))


def _stands(result: Result, retry_failed: bool) -> bool:
    """A 5xx says nothing about the request: a server that is going down may answer so."""
    return not result.error or not (retry_failed or (result.status or 0) >= 500)
