"""The op: its calls, its derivative ops, its batches and its decorator."""
