"""The `eyrie` command and its subcommands."""
