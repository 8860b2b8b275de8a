"""The layers that a decoder is built from. Each one computes through a `Backend`."""
