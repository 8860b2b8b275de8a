"""Runs work that a request can make crash, hang or fill the memory, in a process of its own."""
