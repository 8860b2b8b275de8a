"""Anthropic's Messages API, translated to and from the requests of the engine."""
