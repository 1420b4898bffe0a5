"""`to_torch`: PyTensor graphs as nodes of Torch's autograd."""
