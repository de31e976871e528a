"""What is stored: run folders, checkpoints, the cache, exported detectors, and their formats."""
