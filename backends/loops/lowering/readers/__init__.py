"""What each op means, as work in a scope. Importing this fills the table of readers."""

from ofg.backends.loops.lowering.readers import arithmetic, control, indexing, linalg, scan, shapes

__all__ = ["arithmetic", "control", "indexing", "linalg", "scan", "shapes"]
