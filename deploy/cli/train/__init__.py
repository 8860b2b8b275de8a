"""`eyrie train-drafter`: records the target's completions, and trains a drafter on them."""
