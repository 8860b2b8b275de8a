"""The HTTP server: routes, authentication, uploads and the playground."""
