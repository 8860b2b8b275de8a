"""The front end: turns a request into tokens for the scheduler, and its tokens into text."""
