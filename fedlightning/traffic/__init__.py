"""Capture bytes → packets → labelled flow windows, and the simulated plant. Nothing here imports torch."""
