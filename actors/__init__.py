"""The workers, the links between them, and two ways to run them: on Ray and in one process."""
