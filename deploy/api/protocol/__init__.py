"""OpenAI's request and response bodies, and their conversion to and from the engine's types."""
