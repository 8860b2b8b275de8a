"""Compiles a JSON Schema in three passes: `normalize`, `shape_builder` and `grammar`."""
