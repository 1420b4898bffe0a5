"""Graph rewrites that prepare for regions."""
