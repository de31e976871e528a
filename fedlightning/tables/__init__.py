"""Table files → encoded rows. Nothing here imports torch."""
