"""What the small distribution, `fedlightning-sensor`, says when it is asked for more than it can do."""

from collections.abc import Iterator
from contextlib import contextmanager

from fedlightning.errors import UserError

_FOR_TABLES = (
    "A table detector needs {module}, which fedlightning-sensor leaves out. "
    "Add it with: pip install --no-index --find-links WHEELS 'fedlightning-sensor[tables]'"
)
_FOR_THE_REST = (
    "This needs {module}, which fedlightning-sensor leaves out. A sensor runs detect, calibrate, inspect, and test on "
    "a detector's folder. For the rest, install the whole of fedlightning, in an environment of its own."
)


@contextmanager
def missing_modules_explained(tables: bool = False) -> Iterator[None]:
    """In a sensor's install, turn a missing dependency into a `UserError`. `tables` if that extra would bring it."""
    try:
        yield
    except ModuleNotFoundError as error:
        module = (error.name or __package__).partition(".")[0]
        if module == __package__ or not _is_installed("fedlightning-sensor") or _is_installed("fedlightning"):
            raise
        raise UserError((_FOR_TABLES if tables else _FOR_THE_REST).format(module=module)) from None


def _is_installed(distribution: str) -> bool:
    from importlib import metadata

    return any(True for _ in metadata.distributions(name=distribution))
