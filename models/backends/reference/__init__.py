"""Plain torch, which runs on any device. The other backends are tested against it."""
