"""Drafters: they guess the next few tokens from the target's hidden states."""
