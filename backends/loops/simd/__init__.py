"""Vector values, and mathematical functions of them, in LLVM."""
