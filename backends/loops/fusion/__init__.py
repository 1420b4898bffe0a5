"""Which nodes become a region."""
