"""From a region's graph to its dataflow."""
