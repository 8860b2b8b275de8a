"""`eyrie run-batch`: a file of requests, or a folder to ask about, to a file of results."""
