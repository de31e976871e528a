"""The round loop, local training, placing clients on ranks, exchange and the compiled step."""
