"""The kernels, behind one interface. `select.py` chooses a backend for a device."""
