"""Compares a stage's logits with those of transformers in float32.

Rounding to bfloat16, or to fewer bits, makes every right answer differ from those. Plain torch with
the same flags shows by how much, and the kernels are allowed twice that.
"""

from collections.abc import Mapping
from functools import cache
from typing import Any
from unittest.mock import patch

import torch
from msgspec.structs import replace
from torch import Tensor

from eyrie.actors.plan import PipelinePlan
from eyrie.cluster.messages import Batch, pack_pages
from gpu_checks.bench import Bench
from gpu_checks.random_models import in_plain_torch, load_in_transformers
from gpu_checks.workloads import Stepper, Workload, text_of

NUM_LAYERS = 2  # more random layers would only magnify the rounding, and so hide faults
_FLOAT32_ROUNDING = 1e-4


def relative_errors(actual: Tensor, expected: Tensor) -> Tensor:
    """One for each row. A row with a NaN is infinitely wrong."""
    errors = (actual.float() - expected).norm(dim=1) / expected.norm(dim=1)
    return errors.nan_to_num(torch.inf, torch.inf)


def allowance(plain_error: Tensor) -> float:
    return max(_FLOAT32_ROUNDING, 2 * float(plain_error))


class Comparison:
    def __init__(
        self, bench: Bench, plan: PipelinePlan, config: Any, workloads: Mapping[str, Workload]
    ) -> None:
        torch.backends.cuda.enable_cudnn_sdp(False)  # it would build a plan for each new length
        self._bench = bench
        # Taking a chunk's tokens for drafts gives the logits of them all.
        self._workloads = {
            name: each._replace(is_prefill=False) for name, each in workloads.items()
        }
        self._expected = _logits_in_transformers(bench, plan, config, workloads)
        plain = Stepper(bench, in_plain_torch(plan))
        errors = torch.cat([self._errors(plain, name) for name in workloads])
        bench.note("plain torch's error", f"median {errors.median():.1e}, worst {errors.max():.1e}")
        self._allowed_median, self._allowed = allowance(errors.median()), allowance(errors.max())
        del plain
        bench.free_memory()

    def check(self, label: str, stepper: Stepper) -> None:
        errors = []
        for name in self._workloads:
            with self._bench.attempt(f"{label}, {name}"):
                errors.append(self._errors(stepper, name))
                self._require(f"{label}, {name}", errors[-1].max(), self._allowed)
        self._require(f"{label}, the median row", torch.cat(errors).median(), self._allowed_median)
        self._check_sensitivity(label, stepper)

    def _require(self, name: str, error: Tensor, allowed: float) -> None:
        self._bench.require(name, float(error) <= allowed, f"error {error:.1e} of {allowed:.1e}")

    def _check_sensitivity(self, label: str, stepper: Stepper) -> None:
        """The allowance must be too small for a step that reads half its context twice."""
        name = max(self._workloads, key=lambda name: self._workloads[name].seqs[0].start)
        first = stepper.prepare(self._workloads[name]).seqs[0]
        pages, half = list(first.pages(0)), first.start // self._bench.sizes.page // 2
        pages[:half] = pages[half : 2 * half]
        wrong = Batch(0, [replace(first, page_tables=[pack_pages(pages)])], [], [])
        logits = _logits_of(stepper, wrong)
        error = float(relative_errors(logits, self._expected[name][: len(logits)]).median())
        is_noticed = error > self._allowed_median
        self._bench.require(f"{label}, wrong pages would show", is_noticed, f"error {error:.1e}")

    def _errors(self, stepper: Stepper, name: str) -> Tensor:
        logits = _logits_of(stepper, stepper.prepare(self._workloads[name]))
        return relative_errors(logits, self._expected[name])


def _logits_of(stepper: Stepper, batch: Batch) -> Tensor:
    head, logits = stepper.stage.decoder.head, []

    def watched(hidden: Tensor) -> Tensor:
        logits.append(head(hidden))
        return logits[-1]

    with patch.object(stepper.stage.decoder, "head", watched):
        stepper.run(batch)
    return torch.cat(logits)


def _logits_in_transformers(
    bench: Bench, plan: PipelinePlan, config: Any, workloads: Mapping[str, Workload]
) -> dict[str, Tensor]:
    model = load_in_transformers(plan, config, torch.float32)
    all_seqs = [seq for workload in workloads.values() for seq in workload.seqs]

    @cache
    def hidden_states(stream: int) -> Tensor:
        """In chunks, since float32 attention to a whole long context would not fit."""
        stop = max(start + length for own, start, length in all_seqs if own == stream)
        token_ids = text_of(stream, bench.sizes, config.vocab_size)[:stop]
        text = torch.tensor([token_ids], device=bench.device)
        chunks, past = [], None
        for chunk in text.split(bench.sizes.chunk, 1):
            output = model.model(chunk, past_key_values=past, use_cache=True)
            chunks, past = [*chunks, output.last_hidden_state[0]], output.past_key_values
        return torch.cat(chunks)

    return {
        name: model.lm_head(torch.cat([hidden_states(s)[at : at + n] for s, at, n in each.seqs]))
        for name, each in workloads.items()
    }
