"""Federating between machines: identities, the links that carry signed messages, and masking."""
