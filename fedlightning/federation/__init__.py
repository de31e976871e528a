"""The papers' round: a server, clients, and the messages between them. Nothing here starts a process."""
