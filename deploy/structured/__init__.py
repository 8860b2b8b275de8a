"""Structured output: grammars that constrain decoding, and validation of the finished JSON."""
