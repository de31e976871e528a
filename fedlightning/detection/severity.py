"""How much an event matters, for the outputs that rank events."""

from typing import Any

Event = dict[str, Any]
SEVERITIES = ("high", "medium", "low")
FINDINGS = ("open", "notice", "rows")  # the events that report something new about the network
_GOOD_HEALTH = ("ok", "reloaded", "readable", "resumed", "started", "stopped")


def severity_of(event: Event) -> str:
    """One of `SEVERITIES`. A table's rows have none of their own."""
    return event["severity"] if event.get("severity") in SEVERITIES else "medium"


def is_trouble(event: Event) -> bool:
    """Whether the event says that the detector does not see or work as it should. An unknown status does."""
    return event.get("event") == "overflow" or (
        event.get("event") == "health" and event.get("status") not in _GOOD_HEALTH
    )


def is_heartbeat(event: Event) -> bool:
    return event.get("event") == "health" and event.get("status") == "ok"
