"""What a batch prints: a progress bar on a terminal, its first failures, and a summary."""

import sys
from pathlib import Path

from tqdm import tqdm

from eyrie.deploy.cli.batch.results import Result
from eyrie.deploy.cli.batch.resume import Resumed

_MAX_FAILURES_SHOWN = 5
_LOG_INTERVAL_S = 30


class Progress:
    def __init__(self, resumed: Resumed, output: Path) -> None:
        self._total, self._output = resumed.num_entries, output
        self._num_done = len(resumed.done)
        self.num_failed = sum(bool(result.error) for result in resumed.done)
        self._num_shown = 0
        self._bar = tqdm(
            total=self._total,
            initial=self._num_done,
            unit="req",
            mininterval=0.1 if sys.stderr.isatty() else _LOG_INTERVAL_S,
            miniters=1,
            smoothing=0,  # replies come in bursts, so only the mean rate predicts the end
        )

    def count(self, result: Result) -> None:
        self._num_done += 1
        if result.error:
            self.num_failed += 1
            self._bar.set_postfix(failed=self.num_failed, refresh=False)
            if self._num_shown < _MAX_FAILURES_SHOWN:
                self._num_shown += 1
                name = "" if result.custom_id is None else f" {result.custom_id!r:.200}"
                self._bar.write(f"Failed{name}: {result.error:.500}", sys.stderr)
        self._bar.update()

    def close(self) -> None:
        self._bar.close()
        summary = f"{self._num_done - self.num_failed:,} answered, {self.num_failed:,} failed"
        if (num_left := self._total - self._num_done) > 0:
            summary += f", {num_left:,} left for the next run"
        print(f"{self._output}: {summary}", file=sys.stderr)
