"""The compiler passes that every backend gets, and the order of all passes."""
