"""The shipped data sources."""
