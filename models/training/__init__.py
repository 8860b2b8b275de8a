"""Trains an Eagle-3 drafter from files of the target's features."""
