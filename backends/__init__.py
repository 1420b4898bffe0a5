"""Lowerings of PyTensor graphs. A backend never states a derivative."""
