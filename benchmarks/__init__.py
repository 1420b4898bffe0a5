"""Speed measurements. `make bench` runs them all; `python -m benchmarks NAME` runs one."""
