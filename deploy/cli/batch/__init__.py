"""`eyrie run-batch`: a file of requests, or a folder of files to ask about, to a file of results."""
