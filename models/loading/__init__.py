"""Finds checkpoints, and reads their configs and tensors."""
