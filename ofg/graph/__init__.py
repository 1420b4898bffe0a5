"""Copying, rebuilding and comparing PyTensor graphs."""
