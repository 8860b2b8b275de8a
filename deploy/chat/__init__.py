"""Turns a conversation into token ids. `writer.py` is the way in."""
