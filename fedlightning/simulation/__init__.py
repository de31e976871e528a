"""The federation on Fabric ranks, and all that needs every client's samples at once."""
