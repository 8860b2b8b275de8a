"""Penalties, biases, grammars and log-probabilities, whatever the drafter proposes."""

import itertools
import json
from collections import Counter
from dataclasses import dataclass
from types import SimpleNamespace

import jsonschema
import pytest
import torch
from llguidance import LLParserLimits

from eyrie.deploy.structured import matcher as vocabulary
from tests.kit import tiny
from tests.kit.oracle import assert_same
from tests.kit.rig import Rig, Scripted, logprobs_of, output
from tests.kit.tiny import EOS, WIDE

BYTES = tiny.tokenizer().backend_tokenizer
PARTS = ("Hello there",)
SCHEMA = {
    "type": "object",
    "properties": {
        "kind": {"enum": ["eagle", "egret", "kite"]},
        "spans": {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 4},
        "name": {"type": "string", "maxLength": 5},
    },
    "required": ["kind", "spans", "name"],
    "additionalProperties": False,
}
GUIDED = {
    "response_format": {"type": "json_schema", "json_schema": {"name": "bird", "schema": SCHEMA}},
    "max_tokens": 400,
}
PENALISED = {"repetition_penalty": 1.5, "frequency_penalty": 0.4, "presence_penalty": 0.3}


def token(character):
    return BYTES.encode(character).ids[0]


def rigs_that_draft(model, request, **changes):
    """One drafter that is always right, and one that errs at each place."""
    return [Rig(model, Scripted(request.token_ids, at), [4], **changes) for at in (None, 0, 1, 2)]


def run(rig, **options):
    request = rig.add(*PARTS, **options)
    rig.run()
    return request


@dataclass
class Stubborn(Scripted):
    """Proposes its script in every step."""

    def propose(self, block):
        return [self.script[:count] for count in block.num_proposals]


@pytest.fixture(scope="module")
def plain(vision_model):
    return Rig(vision_model)


@pytest.mark.parametrize("options", [{}, PENALISED | {"logit_bias": {7: 3}}, GUIDED], ids=len)
def test_logprobs_of_accepted_replaced_and_bonus_tokens_are_the_models_own(
    vision_model, plain, oracle, options
):
    options = options | {"logprobs": True, "top_logprobs": 3, "temperature": 1.5, "seed": 1}
    baseline = run(plain, **options)
    answer = output(baseline)
    expected = oracle.forward(PARTS, answer)[0][-len(answer) - 1 : -1].log_softmax(-1)
    token_ids = torch.cat([torch.tensor(answer)[:, None], expected.topk(3).indices], 1)
    for rig in [plain, *rigs_that_draft(vision_model, baseline)]:
        rig.add("A neighbour that wants none, and one that wants more", ignore_eos=True)
        rig.add("More", logprobs=True, top_logprobs=9)
        rankings = logprobs_of(run(rig, **options))
        assert rankings[..., 0].tolist() == token_ids.tolist()
        assert_same(rankings[..., 1], expected.gather(1, token_ids))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"repetition_penalty": 1.7}, {"repetition_penalty": 1.7}),
        ({"repetition_penalty": 0.6}, {"repetition_penalty": 0.6}),
        (
            {"logit_bias": {9: 2.5}, "repetition_penalty": 1.3},
            {"sequence_bias": [[[9], 2.5]], "repetition_penalty": 1.3},
        ),
        (
            {"logit_bias": {EOS: 100}, "min_tokens": 6},
            {"sequence_bias": [[[EOS], 100.0]], "min_new_tokens": 6},
        ),
    ],
    ids=str,
)
def test_greedy_tokens_are_those_of_transformers(vision_model, plain, oracle, ours, theirs):
    parts = (WIDE, "Hi")
    inputs = oracle.inputs(*parts)
    generated = oracle.model.generate(**inputs, max_new_tokens=24, do_sample=False, **theirs)
    expected = generated[0, inputs.input_ids.numel() :].tolist()
    baseline = plain.add(*parts, max_tokens=24, **ours)
    plain.run()
    assert output(baseline) == expected != plain.answer(*parts, max_tokens=24)
    for rig in rigs_that_draft(vision_model, baseline):
        assert rig.answer(*parts, max_tokens=24, **ours) == expected


@pytest.mark.parametrize(("frequency", "presence"), [(2, 0), (0, 2), (0.5, -1.5)])
def test_a_draft_that_repeats_itself_pays_within_its_block(
    vision_model, plain, oracle, frequency, presence
):
    favourite, boost, expected = token("~"), 4.0, []
    for _ in range(12):
        logits = oracle.forward(PARTS, expected)[0][-1]
        logits[favourite] += boost
        for token_id, count in Counter(expected).items():
            logits[token_id] -= frequency * count + presence
        expected.append(int(logits.argmax()))
    assert 0 < expected.count(favourite) < 12

    options = {"frequency_penalty": frequency, "presence_penalty": presence, "ignore_eos": True}
    options["logit_bias"] = {favourite: boost}
    baseline = run(plain, **options)
    assert output(baseline) == expected
    stubborn = Rig(vision_model, Stubborn([favourite] * 3))
    for rig in [stubborn, *rigs_that_draft(vision_model, baseline)]:
        assert rig.answer(*PARTS, **options) == expected


@pytest.mark.parametrize("seed", range(3))
def test_a_draft_may_break_the_grammar_at_any_place(vision_model, plain, seed):
    options = GUIDED | {"temperature": 1, "seed": seed}
    baseline = run(plain, **options)
    assert baseline.token_ids[-1] == EOS
    jsonschema.validate(json.loads(BYTES.decode(output(baseline))), SCHEMA)
    wild = [Rig(vision_model, Stubborn([t] * 3)) for t in (EOS, token(" "), tiny.VOCAB_SIZE - 1)]
    for rig in [*wild, *rigs_that_draft(vision_model, baseline)]:
        assert rig.answer(*PARTS, **options) == output(baseline)


def test_tokens_that_the_grammar_forces_replace_wrong_drafts(vision_model):
    rig = Rig(vision_model, Stubborn([0] * 3))
    schema = {"const": "a fixed text of some length"}
    answer = rig.answer(
        "Hi", response_format={"type": "json_object", "schema": schema}, max_tokens=99
    )
    assert json.loads(BYTES.decode(answer)) == schema["const"]
    assert rig.stats.accepted_tokens == rig.stats.draft_tokens >= 18


def test_a_grammar_that_is_slow_keeps_fewer_drafts_and_the_same_text(
    vision_model, plain, monkeypatch
):
    options = {"response_format": {"type": "json_object", "schema": {"const": "x" * 22}}}
    expected, counts = plain.answer("Hi", max_tokens=99, **options), []
    # On this clock, each draft takes a second.
    monkeypatch.setattr(vocabulary, "time", SimpleNamespace(thread_time=itertools.count().__next__))
    for seconds in range(4):
        monkeypatch.setattr(vocabulary, "_WALK_S", seconds)
        rig = Rig(vision_model, Stubborn([0] * 3))
        assert rig.answer("Hi", max_tokens=99, **options) == expected
        counts.append(rig.stats.draft_tokens)
    assert counts == [0, 12, 16, 18]


def test_a_model_that_loves_whitespace_still_ends_its_json(plain):
    blanks = dict.fromkeys(map(token, " \n\t\r"), 100)
    answer = plain.answer(
        "Hi", logit_bias=blanks, **GUIDED | {"max_tokens": None, "logprobs": True}
    )
    assert "".join(BYTES.decode(answer).split()).startswith('{"kind":"')


def test_a_grammar_that_is_complete_outranks_min_tokens(plain):
    answer = plain.answer(*PARTS, **GUIDED | {"min_tokens": 400})
    assert answer == plain.answer(*PARTS, **GUIDED)


@pytest.mark.parametrize("options", [PENALISED | {"max_tokens": 30}, GUIDED], ids=len)
def test_logits_processing_survives_the_loss_of_a_batch_in_flight(
    vision_model, plain, drafter, options
):
    options = options | {"temperature": 1, "seed": 5, "logprobs": True}
    baseline, rig = run(plain, **options), Rig(vision_model, drafter)
    request = rig.add(*PARTS, **options)
    while request.num_output_tokens < 10:
        rig.step()
    assert rig.scheduler.schedule()
    rig.scheduler.reset()
    rig.run()
    assert request.token_ids == baseline.token_ids
    assert_same(logprobs_of(request), logprobs_of(baseline))


def test_a_grammar_that_gives_out_fails_only_its_own_request(vision_model, drafter, monkeypatch):
    monkeypatch.setattr(vocabulary, "GRAMMAR_LIMITS", LLParserLimits(max_lexer_states=60))
    rig = Rig(vision_model, drafter)
    schema = {"type": "string", "minLength": 200}
    doomed = rig.add(
        "Hi", response_format={"type": "json_object", "schema": schema}, max_tokens=400
    )
    assert len(rig.answer("Hi", max_tokens=100, ignore_eos=True)) == 100
    (failure,) = (each for each in rig.outputs if each.failure)
    assert (failure.request_id, failure.failure.as_error().status) == (doomed.id, 400)
    assert "response_format cannot be enforced" in str(failure.failure.as_error())
    assert doomed.num_output_tokens > 0


def test_drafts_do_not_use_up_a_grammar(vision_model, plain, monkeypatch):
    """With so few states, a matcher gives out several times in one answer."""
    schema = {"type": "string", "pattern": "[aeiou].{6}x$", "maxLength": 40}
    options = {"response_format": {"type": "json_object", "schema": schema}, "max_tokens": 200}
    expected, starts = plain.answer("Hi", **options), []
    start_over = vocabulary.LLGuidanceMatcher._rebuild
    monkeypatch.setattr(vocabulary, "GRAMMAR_LIMITS", LLParserLimits(max_lexer_states=400))
    monkeypatch.setattr(
        vocabulary.LLGuidanceMatcher, "_rebuild", lambda guide: starts.append(start_over(guide))
    )
    rig = Rig(vision_model, Stubborn([token("a"), token("b"), token("e")]))
    assert rig.answer("Hi", **options) == expected
    assert len(starts) > 1
