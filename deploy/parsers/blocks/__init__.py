"""Completions that are a series of typed blocks: thinking, text and calls, in any order."""
