"""Decodes image files into RGB pixels."""
