"""`eyrie run-batch`: a file of requests, or a folder of images, to a file of results."""
