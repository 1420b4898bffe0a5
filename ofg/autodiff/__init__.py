"""Reverse and forward mode, users' rules, and the table of links that drives both modes."""
