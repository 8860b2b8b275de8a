"""What users call: the Serve application, the HTTP API, the Python client and the commands."""
