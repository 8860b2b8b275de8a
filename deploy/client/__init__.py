"""`eyrie.Client`, which calls a deployment through its Serve handle."""
