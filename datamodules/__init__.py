"""Client shards, data sources, partitioners and splits."""
