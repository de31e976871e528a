"""Capture bytes → packets → labelled flow windows. Nothing here imports torch."""
