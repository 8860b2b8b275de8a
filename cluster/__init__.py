"""The coordinator and its scheduler, which hold all state. Nothing here uses tensors or Ray."""
