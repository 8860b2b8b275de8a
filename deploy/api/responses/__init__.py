"""OpenAI's Responses API, which is served as a chat and stores nothing."""
