"""Capture bytes → packets."""
