"""The sections of the check. In each module, `PROCESSES` has a function for each process."""
