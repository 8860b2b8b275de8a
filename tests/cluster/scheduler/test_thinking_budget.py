from eyrie.cluster.engine_messages import NewRequest, ThinkingBudget
from eyrie.cluster.scheduler.request import Request

START, END = 8, 9


def state_of(num_tokens, has_begun):
    budget = ThinkingBudget(num_tokens, START, END, has_begun)
    return Request.of(NewRequest("0", [1], 20, thinking_budget=budget)).logits_state


def step(state, drafts):
    drafts, params = state.prepare_step(drafts)
    return drafts, list(params.bias)


def test_no_step_passes_the_budget_and_then_the_end_is_forced():
    state = state_of(3, has_begun=False)
    assert step(state, [1, START, 2]) == ([1], [])
    state.advance([1, START])
    assert step(state, [2, 3, 4]) == ([2, 3], [])
    state.advance([2, 3, 4])
    assert step(state, [5]) == ([], [END])
    state.advance([END])
    assert step(state, [5, 6]) == ([5, 6], [])


def test_reasoning_that_the_prompt_began_counts_from_the_first_token():
    assert step(state_of(0, has_begun=True), [1]) == ([], [END])
