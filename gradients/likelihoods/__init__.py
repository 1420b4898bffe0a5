"""Log densities and tails of families, in log space."""
