"""Questions to a finished run: its scores on any data, its predictions, and the features that it relies on."""
