"""Makes a tiny model want to write a given text in Inkling's blocks."""

from eyrie.actors import sampler
from eyrie.actors.logits_processor import apply_logits_params
from tests.kit import tiny
from tests.kit.templates import BLOCK_TOKENS

WORDS = tiny.tokenizer([*tiny.SPECIAL_TOKENS[:2], *BLOCK_TOKENS])


def favour(monkeypatch, written, num_prompt_tokens):
    """The text's tokens get the highest logits, before any grammar is applied."""
    script = [*WORDS.encode(written + "<|end_message|>"), tiny.EOS]

    def favour_the_script(logits, seqs, device_config):
        places = (at - num_prompt_tokens for seq in seqs for at in seq.sampled_positions)
        for line, at in zip(logits, places, strict=True):
            line[script[min(at, len(script) - 1)]] += 1000
        return apply_logits_params(logits, seqs, device_config)

    monkeypatch.setattr(sampler, "apply_logits_params", favour_the_script)
