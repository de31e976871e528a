"""The one training step, its batches and its faster wrappers; a Trainer for other people's modules."""
