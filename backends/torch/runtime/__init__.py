"""Functions that a lowered graph calls on tensors."""
