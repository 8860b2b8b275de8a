"""`eyrie train-drafter`: the target answers questions about pictures; a drafter learns from it."""
