"""Parses reasoning and tool calls out of a completion, and writes the grammar that it follows."""
