"""The random counts, times and sizes from which the kinds of simulated traffic are made."""

from dataclasses import replace
from typing import Any

from numpy.random import Generator

from fedlightning.synthetic.activities import ACK, FIN, OTHER, PSH, RST, SYN, URG, Activity
from fedlightning.traffic.capture.packets import ICMP, TCP, UDP

_CRAFTED_FLAGS = (*[SYN] * 4, *[SYN | ACK] * 2, ACK, PSH | ACK, RST, RST | ACK, FIN | ACK, FIN | PSH | URG, 0)


class Draws:
    """Draws activities for slots of so many seconds. Counts are for ten seconds, and do not shrink with the slot."""

    def __init__(self, rng: Generator, slot_seconds: float) -> None:
        self.rng, self.slot_seconds, self.scale = rng, slot_seconds, max(1, slot_seconds / 10)

    def ordinary(self) -> Activity:
        """A few polls, which a host under load may leave without data."""
        flows = self.spread(1, 8)
        polls = self.talks(flows, self.spread(1, flows), self.spread(2, 200), self.any_time())
        sizes = self.either(*[(polls.request_bytes, polls.reply_bytes)] * 2, (polls.request_bytes, 0), (0, 0))
        return replace(polls, answered=1, failing=0, request_bytes=sizes[0], reply_bytes=sizes[1])

    def talks(self, flows: int, sources: int, requests: int, seconds: float, protocol: int | None = None) -> Activity:
        """Requests and replies. A tap may see one direction alone."""
        protocol, answered = protocol or self.either(TCP, TCP, TCP, UDP), self.either(1, 1, 1, 1, 1, 0)
        sizes = self.spread(2, self.either(100, 1400)), self.spread(2, self.either(300, 1400))
        opens, failing = self.chance(0.6), self.either(0, 0, self.rng.uniform(0, 0.4))
        return Activity(
            protocol,
            flows,
            sources,
            requests,
            answered,
            seconds,
            self.any_time(),
            sizes[0],
            sizes[1],
            None,
            opens,
            failing,
        )

    def spread(self, low: float, high: float) -> int:
        """A count, evenly spread over the orders of magnitude."""
        return max(1, int(low * ((high + 1) / low) ** self.rng.random()))

    def up_to(self, low: float, high: float) -> int:
        """A count that is often near its upper limit, where harmless traffic borders on floods."""
        return self.spread(self.either(low, max(low, high / 3)), high)

    def at_least(self, low: float, high: float) -> int:
        """A count that is often near its lower limit."""
        return self.spread(low, self.either(max(low, high), 3 * low))

    def chance(self, probability: float) -> bool:
        return bool(self.rng.random() < probability)

    def either(self, *choices: Any) -> Any:
        return choices[self.rng.integers(len(choices))]

    def datagrams(
        self, protocol: int, flows: int, sources: int, requests: int, answered: float, seconds: float
    ) -> Activity:
        size = self.either(0, self.spread(1, 1472), int(self.rng.integers(1473)))
        flags, reply = None, size if protocol == ICMP else self.spread(1, 1472)
        if protocol == TCP:
            flags, size, reply = self.either(*_CRAFTED_FLAGS), self.either(0, 0, size), 0
        return Activity(protocol, flows, sources, requests, answered, seconds, self.any_time(), size, reply, flags)

    def protocol(self) -> int:
        return int(self.rng.choice([TCP, UDP, ICMP, OTHER], p=[0.42, 0.38, 0.15, 0.05]))

    def any_time(self) -> float:
        return self.slot_seconds * self.either(self.rng.random(), 10 ** self.rng.uniform(-4, 0))

    def lasting(self, count: int, most_a_second: float) -> float:
        """Seconds in which so many come at this rate or slower."""
        return self.rng.uniform(min(count / most_a_second, self.slot_seconds), self.slot_seconds)

    def within(self, count: int, least_a_second: float) -> float:
        """Seconds in which so many come at this rate or faster."""
        longest = min(count / least_a_second, self.slot_seconds)
        return self.either(longest, longest * 10 ** self.rng.uniform(-3, 0))
