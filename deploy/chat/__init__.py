"""Turns a conversation into token ids. `prompt_encoder.py` is the entry point."""
