"""Reads the files of Mistral's own format as transformers' config, names and processor."""
