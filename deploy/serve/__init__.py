"""Ray Serve: the replica, its deployment, and the private Ray that `eyrie serve` starts."""
