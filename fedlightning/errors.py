"""The one exception that is the user's to fix."""


class UserError(Exception):
    """A wrong file or setting. The message names it and the remedy; the command line prints it and exits 2."""
