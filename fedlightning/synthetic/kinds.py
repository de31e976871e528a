"""The kinds of harmless traffic and of floods. They define what the `plant` recipe takes for a flood.

Each harmless kind stops well short of the flood that it resembles. Where they overlapped, or nearly met, the seed
would decide. Counts are for a slot, and rates for a second.
"""

from collections.abc import Callable
from dataclasses import replace

from fedlightning.synthetic.activities import ACK, FIN, OTHER, RST, SYN, UNEQUAL_FLOWS, Activity
from fedlightning.synthetic.draws import Draws
from fedlightning.traffic.capture.packets import ICMP, TCP, UDP
from fedlightning.traffic.windows.context import BUSY_FLOWS

Kind = Callable[[Draws], list[Activity]]
_LEAST_BYTES = 8  # in a harmless stream's datagrams
_LEAST_UDP_FLOW = 1500, 400  # a flood of one flow has so many packets within a second, or so many in each
_AT_ONCE = 0.1  # seconds in which a few long flows start


def draw(d: Draws, flooded: bool, to_group: bool) -> list[Activity]:
    """What one host gets in an episode."""
    kinds = (GROUP_FLOODS if flooded else GROUP_HARMLESS) if to_group else (FLOODS if flooded else HARMLESS)
    return [replace(each, sent=each.sent or (1, 1)).abridged() for each in d.either(*kinds)(d)]


def _messages(d: Draws, protocol: int, flows: int, sources: int, requests: int, seconds: float) -> Activity:
    """Unanswered datagrams that hold something."""
    size = d.either(d.spread(_LEAST_BYTES, 300), d.spread(_LEAST_BYTES, 1472), int(d.rng.uniform(500, 1472)))
    return replace(d.datagrams(protocol, flows, sources, requests, 0, seconds), request_bytes=size, fragmented=0)


def _long_flows(d: Draws, activity: Activity, requests: int, seconds: float) -> Activity:
    """Flows that run side by side, and share so many requests."""
    starts = d.either(min(_AT_ONCE, seconds), seconds) * d.rng.random() ** 2 * (activity.flows > 1)
    return replace(activity, requests=max(1, requests // activity.flows), seconds=starts, flow_seconds=seconds)


def _burst_or_steady(d: Draws, most_at_once: int, most_a_second: float) -> tuple[int, float]:
    """A harmless count and its seconds: a few at any pace, or more at a steady one."""
    if d.chance(0.4):
        return d.up_to(most_at_once / 8, most_at_once), d.any_time()
    count = d.up_to(most_a_second, 10 * most_a_second * d.scale)
    return count, d.lasting(count, 1.2 * most_a_second)


def _burst_or_sustained(d: Draws, least_at_once: int, least_a_second: float, most: float) -> tuple[int, float]:
    """A flood's count and its seconds: within a second, or more that go on."""
    if d.chance(0.3):
        count = d.at_least(least_at_once, most)
        return count, min(d.slot_seconds, 10 ** d.rng.uniform(-2, 0))
    count = d.at_least(10 * least_a_second * d.scale, most * d.scale)
    return count, d.slot_seconds * d.either(1, d.rng.uniform(0.1, 1))


def _with_errors(d: Draws, flood: Activity) -> list[Activity]:
    """A closed port may answer each datagram with an ICMP error."""
    if d.chance(0.65):
        return [flood]
    errors = replace(flood, protocol=ICMP, flows=1, answered=1, sent=(0, 1), reply_bytes=d.spread(28, 548))
    return [flood, _long_flows(d, errors, flood.flows * flood.requests, max(flood.seconds, flood.flow_seconds))]


def polling(d: Draws) -> list[Activity]:
    """Requests and replies on a few connections or sockets, at any rate."""
    flows = d.either(1, d.spread(1, 30))
    polls = replace(d.talks(flows, d.spread(1, flows), 1, 0), answered=1, fragmented=0.1)
    polls = replace(polls, sent=(1, d.either(1, 1, d.rng.uniform(0.5, 1))))
    return [_long_flows(d, polls, d.spread(60, d.either(5000, 200_000)), d.either(d.slot_seconds, d.any_time()))]


def many_pollers(d: Draws) -> list[Activity]:
    """Many clients that stay connected, and are all served, at any rate."""
    flows = d.spread(20, 400)
    polls = replace(d.talks(flows, d.either(flows, d.spread(1, flows)), 1, 0, TCP), answered=1, opens=False, failing=0)
    return [_long_flows(d, polls, flows * d.spread(5, 2000), d.either(d.slot_seconds, d.any_time()))]


def transfer(d: Draws) -> list[Activity]:
    """A download, a call or a stream over TCP or UDP, whose receiver acknowledges some of it."""
    flows, protocol = d.either(1, 1, d.spread(1, 16)), d.either(TCP, TCP, TCP, UDP, OTHER)
    data = d.either(d.spread(4, 1460), d.spread(900, 1460), 1460 * d.either(1, d.spread(1, 40)))
    receipt = d.either(0, 0, 0, d.spread(1, 60)) if protocol == TCP else d.spread(20, 200)
    sizes, sent = [data, receipt], [1.0, d.either(1, 0.5, d.rng.uniform(0.05, 1))]
    if d.chance(0.5):
        sizes, sent = sizes[::-1], sent[::-1]
    talks = d.talks(flows, d.spread(1, flows), 1, 0, protocol)
    talks = replace(talks, answered=1, request_bytes=sizes[0], reply_bytes=sizes[1], sent=(sent[0], sent[1]))
    return [_long_flows(d, talks, d.spread(100, d.either(5000, 1e6)), d.either(d.slot_seconds, d.any_time()))]


def one_sided_connection(d: Draws) -> list[Activity]:
    """A tap sees the data of a few TCP connections, or only their ACKs."""
    flows, size = d.either(1, 1, d.spread(1, 16)), d.either(0, d.spread(4, 1460), d.spread(900, 1460))
    talks = replace(d.talks(flows, d.spread(1, flows), 1, 0, TCP), answered=0, request_bytes=size)
    talks = replace(talks, reply_bytes=d.either(0 if size else 1460, talks.reply_bytes))
    return [_long_flows(d, talks, d.spread(100, d.either(5000, 200_000)), d.either(d.slot_seconds, d.any_time()))]


def stream(d: Draws) -> list[Activity]:
    """Phasors, voice, video or a tunnel that flow one way."""
    if d.chance(0.25):  # to a concentrator
        flows = d.spread(2, 12)
        requests = flows * d.up_to(50, 600 * d.scale)
        protocol, seconds = UDP, d.lasting(requests // flows, 60)
    else:
        flows, protocol = d.either(1, 1, d.spread(1, 4)), d.either(UDP, UDP, OTHER)
        requests, seconds = _burst_or_steady(d, *{UDP: (600, 220), OTHER: (1500, 700)}[protocol])
    messages = _messages(d, protocol, flows, d.spread(1, flows), 1, 0)
    return [_long_flows(d, replace(messages, fragmented=0.5 * (requests <= 400)), requests, seconds)]


def pings(d: Draws) -> list[Activity]:
    """A monitor's pings, or the errors that a stream to a closed port draws."""
    flows = d.either(1, d.spread(1, 8))
    messages = replace(_messages(d, ICMP, flows, flows, 1, 0), answered=d.either(0, 1))
    return [_long_flows(d, replace(messages, reply_bytes=messages.request_bytes), *_burst_or_steady(d, 150, 28))]


def lookups(d: Draws) -> list[Activity]:
    """Queries or readings, each from a new port. A tap may see only them, or only their answers."""
    flows, seconds = _burst_or_steady(d, 150, 50)
    queries = _messages(d, UDP, flows, d.either(1, d.spread(1, 4)), d.either(1, 1, 1, 2), seconds)
    return [replace(queries, answered=d.either(0, 1, d.rng.uniform(0.6, 1)))]


def connections(d: Draws) -> list[Activity]:
    """A browser, an app that starts, or a poller that connects anew for each poll."""
    flows, seconds = _burst_or_steady(d, 45, 28)
    talks = d.talks(flows, d.either(1, d.spread(1, 4)), d.spread(1, d.either(4, 3000 / flows)), seconds, TCP)
    if d.chance(0.2):  # more at once, if all of them are served
        served = {"answered": 1, "failing": 0, "reply_bytes": d.spread(200, 1460)}
        talks = replace(talks, flows=d.up_to(30, 150), seconds=d.any_time(), **served)  # type: ignore[arg-type]
    return [replace(talks, opens=d.chance(0.8))]


def start_up(d: Draws) -> list[Activity]:
    """A device sends its lookups and its connections to one gateway or proxy."""
    return [replace(each, flows=1 + each.flows // 2) for each in (*lookups(d), *connections(d))]


def refused(d: Draws) -> list[Activity]:
    """A few hosts try again and again to reach a service that is down, or end their connections all at once."""
    answered = d.either(1, 1, 0)
    flows = d.up_to(10, 160 if answered else 70)
    tries = d.datagrams(TCP, flows, d.either(1, d.spread(1, 4)), d.either(1, 1, 2, 3), answered, d.any_time())
    flags = d.either(SYN, SYN, SYN, SYN, SYN | ACK, RST, RST | ACK, FIN | ACK, ACK)
    seconds = max(tries.seconds, min(flows / (500 if answered else 100), d.slot_seconds))
    return [
        replace(tries, flows=flows if flags == SYN else min(flows, 70), flags=flags, request_bytes=0, seconds=seconds)
    ]


def server(d: Draws) -> list[Activity]:
    """Many clients, which are served. Those that stay connected may be more, and all speak at once."""
    flows = d.up_to(10, 300 * d.scale)
    talks = d.talks(flows, d.spread(flows / 4, flows), d.spread(1, 8), d.lasting(flows, 40))
    if talks.protocol == TCP and d.chance(0.4) and talks.answered:
        return [replace(talks, opens=False, seconds=d.any_time(), flows=2 * flows, sources=2 * flows)]
    return [replace(talks, opens=True) if talks.protocol == TCP else replace(talks, answered=1)]


def peers(d: Draws) -> list[Activity]:
    """A packet or two from each of many hosts: a P2P swarm, the answers to a discovery, or a collector's reports."""
    flows, protocol = d.up_to(10, 100), d.either(UDP, UDP, UDP, ICMP, TCP)
    sources, answered = d.either(flows, d.spread(flows / 3, flows)), d.either(0, 0, d.rng.random())
    messages = _messages(d, protocol, flows, sources, d.spread(1, 200 / flows), d.any_time())
    messages = replace(messages, answered=answered, request_bytes=d.spread(_LEAST_BYTES, 400))
    return [replace(messages, flags=None, failing=0.3) if protocol == TCP else messages]


def late_answers(d: Draws) -> list[Activity]:
    """A client opened connections to several hosts just before the slot, and talks with others."""
    flows, others = d.spread(2, 25), d.spread(1, 6)
    answers = d.datagrams(TCP, flows, flows, 1, d.either(0, 0, 1), d.any_time())
    talks = replace(d.talks(others, others, d.spread(1, 6), d.any_time()), answered=1)
    return [replace(answers, flags=d.either(SYN | ACK, SYN | ACK, RST | ACK), request_bytes=0), talks]


def strays(d: Draws) -> list[Activity]:
    """A few odd packets, also in a run, as the resets after an aborted download are."""
    flows = d.either(1, d.spread(1, 20))
    requests, answered = d.either(1, d.spread(1, 8), d.up_to(1, 200 / flows)), d.either(0, 0, 1, d.rng.random())
    stray = d.datagrams(d.protocol(), flows, d.spread(1, flows), requests, answered, d.any_time())
    return [replace(stray, sources=min(stray.sources, 2)) if (stray.flags or 0) & SYN else stray]


def announcements(d: Draws) -> list[Activity]:
    flows = d.up_to(1, 600)
    requests = d.either(1, d.spread(1, 1500 / flows))
    return [d.datagrams(UDP, flows, d.spread(1, flows), requests, 0, d.lasting(flows, 90))]


def multicast_stream(d: Draws) -> list[Activity]:
    """Cyclic I/O, video or market data, at any rate."""
    flows = d.either(1, d.spread(1, 30))
    messages = replace(_messages(d, d.either(UDP, UDP, OTHER), flows, d.spread(1, flows), 1, 0), fragmented=0.25)
    return [_long_flows(d, messages, d.spread(100, 50_000), d.either(d.slot_seconds, d.any_time()))]


def spoofed(d: Draws) -> list[Activity]:
    """Forged sources, with up to three vectors. SYNs count from a lower rate, as each holds some of the victim."""
    if d.chance(0.12):  # an honest client would try again
        flows = d.at_least(BUSY_FLOWS * d.scale, 100 * d.scale)
        return [replace(d.datagrams(TCP, flows, flows, 1, 0, d.within(flows, 3)), flags=SYN)]
    if d.chance(0.3):
        flows = d.at_least(45 * d.scale, 4000 * d.scale)
        syns = d.datagrams(TCP, flows, flows, d.either(1, 1, d.spread(1, 6)), 0, d.within(flows, 4))
        return [replace(syns, flags=d.either(SYN, SYN, SYN | ACK), answered=d.either(0, 0, 1, d.rng.random()))]
    (flows, seconds), vectors = _burst_or_sustained(d, 220, 22, d.either(3000, 3000, 20_000)), []
    for share in d.rng.dirichlet([1] * d.either(1, 1, 2, 3)):
        count, protocol = max(1, round(share * flows)), d.protocol()
        answered = d.either(0, 0, d.rng.uniform(0, 0.5 if protocol == UDP and flows < 600 else 1))
        sources = d.either(count, d.spread(count / 3, count))
        vectors.append(d.datagrams(protocol, count, sources, 1, answered, seconds))
    return vectors


def spoofed_datagrams(d: Draws) -> list[Activity]:
    """Like `peers`, but far more."""
    flows, seconds = _burst_or_sustained(d, 220, 22, 10_000)
    return [_messages(d, UDP, flows, d.either(flows, d.spread(flows / 3, flows)), 1, seconds)]


def reflection(d: Draws) -> list[Activity]:
    """Reflectors or bots, each of which sends several packets, with up to four vectors."""
    flows, seconds, vectors = d.at_least(45, 600), d.slot_seconds * d.either(1, d.rng.random()), []
    packets = d.at_least(450 * d.scale, 10_000)
    for flow_share, packet_share in d.rng.dirichlet([1] * d.either(1, 2, 3, 4), 2).T:
        count, protocol = max(1, round(flow_share * flows)), d.either(UDP, d.protocol())
        requests = 1 + int(packet_share * packets / count * (3 if count > UNEQUAL_FLOWS else 1))
        sources = d.either(count, d.spread(count / 3, count))
        vectors.append(d.datagrams(protocol, count, sources, requests, 0, seconds))
    return vectors


def new_ports(d: Draws) -> list[Activity]:
    """A few sources, with a new port for each packet."""
    protocol, answered = d.either(TCP, TCP, UDP), d.either(0, 0, 1, d.rng.random())
    flood = d.datagrams(protocol, 1, d.either(1, 1, d.spread(1, 20)), d.either(1, 1, 2), answered, 0)
    least = (350, 35) if answered else (160, 16)
    if protocol == UDP and flood.request_bytes:  # more than lookups and readings
        least = 400, 90
    flows, seconds = _burst_or_sustained(d, *least, 5000)
    flood = replace(flood, flows=flows, seconds=seconds)
    return _with_errors(d, flood) if protocol == UDP else [flood]


def connection_flood(d: Draws) -> list[Activity]:
    """Whole connections. Fewer will do if they come all at once and carry next to nothing."""
    if d.chance(0.6):
        flows = d.at_least(70, 600)
        talks = d.talks(flows, d.either(1, 1, d.spread(1, 4), flows), d.spread(1, 4), d.within(flows, 100), TCP)
        request = d.either(0, d.spread(2, 30), d.spread(2, 30))
        talks = replace(talks, request_bytes=request, reply_bytes=d.spread(2, 30) if request else 0)
    else:
        flows, seconds = _burst_or_sustained(d, 350, 65, 2000)
        talks = d.talks(flows, d.either(1, d.spread(1, 4), d.spread(5, flows)), d.spread(1, 3), seconds, TCP)
    talks = replace(talks, opens=True, answered=1, failing=d.either(0, d.rng.uniform(0, 0.9)))
    if d.chance(0.5):
        return [talks]
    served, dropped, reset = (1 + int(share * flows) for share in d.rng.dirichlet([3, 2, 1]))  # by a victim under load
    bare = replace(talks, requests=1, request_bytes=0, reply_bytes=0, failing=0)
    return [
        replace(talks, flows=served),
        replace(bare, flows=dropped, flags=SYN, answered=0, seconds=talks.seconds * d.rng.random() ** 3),
        replace(bare, flows=reset, flags=ACK, sent=(0, 1), seconds=talks.seconds * d.rng.random() ** 3),
    ]


def few_flows(d: Draws) -> list[Activity]:
    """One flow, or a few. What no honest stream would send counts from a lower rate."""
    flows, protocol = d.either(1, 1, 1, d.spread(1, 4), d.spread(1, 40)), d.either(TCP, TCP, UDP, UDP, ICMP, OTHER)
    flood = d.datagrams(protocol, flows, d.spread(1, flows), 1, d.either(0, protocol in (ICMP, TCP)), 0)
    flood, least = replace(flood, fragmented=0), (450, 60)
    if protocol != TCP and d.chance(0.2):
        flood, least = replace(flood, request_bytes=1472, fragmented=1), (800, 80)
    elif protocol in (UDP, OTHER) and flood.request_bytes:
        at_once, a_second = _LEAST_UDP_FLOW if protocol == UDP else (3500, 1500)
        least = at_once, max(a_second, 130 * min(flows, 12))
    return [_long_flows(d, flood, *_burst_or_sustained(d, *least, d.either(30_000, 1e6)))]


def one_flow(d: Draws) -> list[Activity]:
    """A flood that only its rate tells from a stream."""
    flood = _long_flows(d, _messages(d, UDP, 1, 1, 1, 0), *_burst_or_sustained(d, *_LEAST_UDP_FLOW, 20_000))
    return _with_errors(d, flood)


def broadcast_flood(d: Draws) -> list[Activity]:
    """From many ports or sources, or the pings of a smurf attack."""
    if d.chance(0.3):
        return [_long_flows(d, d.datagrams(ICMP, 1, 1, 1, 0, 0), *_burst_or_sustained(d, 450, 60, 30_000))]
    flows = d.spread(1500, 5000)
    return [d.datagrams(UDP, flows, d.spread(1, flows), 1, 0, d.within(flows, 150))]


# A kind that stands twice is drawn twice as often.
HARMLESS: tuple[Kind, ...] = (
    *(polling, many_pollers, transfer, transfer, one_sided_connection, stream, stream, stream, pings),
    *(lookups, connections, connections, start_up, refused, server, peers, late_answers, strays),
)
FLOODS: tuple[Kind, ...] = (
    *(spoofed, spoofed, spoofed, spoofed_datagrams, reflection, reflection),
    *(new_ports, new_ports, connection_flood, connection_flood),
    *(few_flows, few_flows, few_flows, few_flows, one_flow, one_flow),
)
GROUP_HARMLESS: tuple[Kind, ...] = (announcements, multicast_stream)
GROUP_FLOODS: tuple[Kind, ...] = (broadcast_flood,)
