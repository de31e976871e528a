"""A run's settings, and reading them from files, flags and objects."""
