"""Programs that use a client library as its users do, and print what it gave them.

Each runs in a process of its own, since these libraries change global state as they are imported.
"""
