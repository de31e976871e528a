"""The exceptions that the command line reports in words."""


class UserError(Exception):
    """A wrong file or setting. The message names it and the remedy; the command line prints it and exits 2."""


class RunFailed(Exception):
    """A rank raised, hung or was killed. The message says where; the command line prints it and exits 1."""


def require(holds: bool, message: str) -> None:
    """Raise a `UserError` with this message unless the condition holds."""
    if not holds:
        raise UserError(message)
