"""The lowering of each op, in a table for each family of ops."""
