"""One file for each model family. They are listed in `eyrie.models.target`."""
