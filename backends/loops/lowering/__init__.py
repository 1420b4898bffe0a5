"""From a region's graph to its plan."""
