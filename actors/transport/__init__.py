"""Carries messages and tensors between the processes of a pipeline, without Ray."""
