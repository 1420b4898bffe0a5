"""From dataflow to a plan: the order of the work, and where each array is kept."""
