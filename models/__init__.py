"""The maths: decoder slices, model families, drafters and sampling. Nothing here knows Ray."""
