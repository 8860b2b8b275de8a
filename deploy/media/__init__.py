"""Fetches a request's images, and works out the prompt tokens that stand for each."""
