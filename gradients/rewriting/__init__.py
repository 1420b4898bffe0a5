"""Compiler passes on the writes that gradients make. None states a derivative."""
