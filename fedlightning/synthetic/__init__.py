"""The simulated plant, and simulated floods for a site's own captures. Nothing is ever sent."""
