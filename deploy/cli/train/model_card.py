"""A drafter's model card."""

import json
import re
from collections.abc import Mapping

from eyrie.actors.acceptance import NUM_DRAFTS, Acceptance


def write_model_card(facts: Mapping[str, object], acceptance: Acceptance, alone: Acceptance) -> str:
    lines = [
        "# Eagle-3 drafter",
        "",
        "Trained by `eyrie train-drafter` on the target's own completions.",
        "",
    ]
    lines += [f"- {name}: {_as_code(value)}" for name, value in facts.items()]
    lines += ["", "## Acceptance", ""]
    if not acceptance.num_steps:
        return "\n".join([*lines, "Not measured: no held-out prompt was completed.", ""])
    drafts = [f"Draft {number + 1} accepted" for number in range(NUM_DRAFTS)]
    table = [
        ["Drafts from", "Mean acceptance length", *drafts],
        ["---"] * (NUM_DRAFTS + 2),
        ["The drafter alone", *_figures(alone)],
        ["The drafter with prompt lookup, as Eyrie serves it", *_figures(acceptance)],
    ]
    method = (
        f"Replayed on {acceptance.num_completions} greedy completions of held-out prompts "
        f"({acceptance.num_tokens} tokens), with {NUM_DRAFTS} drafts per step."
    )
    return "\n".join([*lines, method, "", *(f"| {' | '.join(row)} |" for row in table), ""])


def _figures(acceptance: Acceptance) -> list[str]:
    shares = (f"{count / acceptance.num_steps:.1%}" for count in acceptance.num_accepted)
    return [f"{acceptance.mean_acceptance_length:.2f}", *shares]


def _as_code(value: object) -> str:
    """Names come from users, and must not become markup."""
    text = value if isinstance(value, str) and value.isprintable() else json.dumps(value)
    longest = max(map(len, re.findall("`+", text)), default=0)
    fence, gap = "`" * (longest + 1), " " * bool(longest)
    return f"{fence}{gap}{text}{gap}{fence}"
