"""The linker behind the `OFG_TORCH` mode."""
