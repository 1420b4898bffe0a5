"""Common functions as ofg ops, each derivative stated once."""
