"""The one exception that is the user's to fix."""


class UserError(Exception):
    """A wrong file or setting. The message names it and the remedy; the command line prints it and exits 2."""


def require(holds: bool, message: str) -> None:
    """Raise a `UserError` with this message unless the condition holds."""
    if not holds:
        raise UserError(message)
