"""The workers, the transport between them, and two ways to run them: on Ray or in one process."""
