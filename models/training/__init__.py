"""Trains an Eagle-3 drafter on stored features: the target's completions and hidden states."""
