"""Turns a request's limit on reasoning into the tokens that the scheduler watches for."""

from tokenizers import Tokenizer

from eyrie.cluster.engine_messages import ThinkingBudget
from eyrie.cluster.errors import RequestError
from eyrie.deploy.parsers.controls import Control
from eyrie.deploy.parsers.output_spec import OutputSpec


def budget_for(num_tokens: int, spec: OutputSpec, tokenizer: Tokenizer) -> ThinkingBudget | None:
    """None if the completion can have no reasoning."""
    if spec.reasoning is None:
        return None
    tags, has_begun = spec.reasoning.tags, spec.reasoning.has_begun
    start, end = tags.start, tags.end
    if spec.blocks:
        tokens = spec.blocks.format.tokens
        start, end, has_begun = tokens[Control.THINKING], tokens[Control.END], False
    start_id, end_id = tokenizer.token_to_id(start), tokenizer.token_to_id(end)
    if start_id is None or end_id is None:
        raise RequestError(
            f"thinking_token_budget (or thinking.budget_tokens) cannot be enforced, since {start} "
            f"and {end} are not single tokens of this model; let max_tokens bound the reasoning",
            param="thinking_token_budget",
        )
    return ThinkingBudget(num_tokens, start_id, end_id, has_begun)
