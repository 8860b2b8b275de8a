"""The coordinator: all state and every decision, with neither tensors nor Ray."""
