"""Drafters, which propose the next few tokens from the target's hidden states."""
