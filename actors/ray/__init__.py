"""Runs the workers as Ray actors. No other code below `deploy` imports Ray."""
