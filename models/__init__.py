"""The models: layers, families, drafters, kernels and sampling. Nothing here imports Ray."""
