"""Plain data: a region's dataflow and its plan."""
