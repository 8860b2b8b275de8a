"""What people touch: the Serve application, the OpenAI routes, the client and the commands."""
