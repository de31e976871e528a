"""Packets → labelled flow windows."""
