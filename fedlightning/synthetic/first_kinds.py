"""The harmless traffic and the floods of simulator 1. Stored runs resume on them, so no draw may change."""

from dataclasses import replace

from fedlightning.synthetic.activities import ACK, OTHER, PSH, RST, SYN, Activity
from fedlightning.synthetic.draws import Draws
from fedlightning.traffic.capture.packets import ICMP, TCP, UDP


def harmless(d: Draws, to_group: bool) -> Activity:
    spread, chance, either = d.spread, d.chance, d.either
    if to_group:  # announcements
        flows = either(spread(1, 600), spread(100, 600))
        sources, requests = spread(1, flows), either(1, spread(1, 1500 / flows))
        return d.datagrams(UDP, flows, sources, requests, 0, d.lasting(flows, 90))
    kind = d.rng.integers(9)
    if kind <= 1:  # a few stray packets, retries or messages
        flows = spread(1, 25)
        requests, answered = either(1, spread(1, 8), spread(1, 200 / flows)), either(0, 0, 1, d.rng.random())
        stray = d.datagrams(d.protocol(), flows, spread(1, flows), requests, answered, d.any_time())
        if (stray.flags or 0) & (SYN | RST):  # a host or two that retry
            return replace(stray, requests=min(requests, 4), sources=min(stray.sources, 2))
        return stray
    if kind == 2:  # a browser, or a few clients
        flows = spread(1, 40)
        return d.talks(flows, spread(1, flows), spread(1, 20), d.any_time())
    if kind == 3:  # a poller that connects anew for each poll
        flows = spread(10, 170 * d.scale)
        return d.talks(flows, spread(1, 4), spread(1, 4), d.lasting(flows, 20))
    if kind == 4:  # a server with many clients
        flows = spread(10, 300 * d.scale)
        server = d.talks(flows, spread(flows / 4, flows), spread(1, 8), d.lasting(flows, 40))
        if server.protocol == TCP and chance(0.4):  # that stay connected
            return replace(server, opens=False, seconds=d.any_time(), flows=2 * flows, sources=2 * flows)
        return server if server.protocol == TCP else replace(server, answered=1)
    if kind == 5:  # readings, each from a new port
        flows = spread(either(20, 100), 550 * d.scale)
        return d.datagrams(UDP, flows, spread(1, 4), 1, 0, d.lasting(flows, 80))
    flows = either(1, spread(1, 8))
    if kind == 6:  # a steady stream, or a monitor's pings
        protocol, most = either((UDP, 1500), (UDP, 1500), (OTHER, 1500), (ICMP, 100))
        requests = spread(10, most * d.scale)
        stream = d.datagrams(protocol, flows, spread(1, flows), requests // flows, either(0, 1), 0.1)
        return replace(stream, flow_seconds=d.lasting(requests, most / 7))
    if kind == 7:  # fast polling
        requests = spread(10, 2800 * d.scale)
        polls = d.talks(flows, spread(1, flows), requests // flows, 0.1)
        polls = replace(polls, flow_seconds=d.lasting(requests, either(300, 3000)))
        return polls if polls.protocol == TCP else replace(polls, answered=1)
    requests = spread(30, 15_000)  # a transfer, either way
    sizes = d.rng.permutation([d.spread(900, 1460) * either(1, 1, 1, spread(1, 10)), either(0, 0, 30)])
    transfer = replace(d.talks(flows, 1, requests // flows, 0.1), request_bytes=sizes[0], reply_bytes=sizes[1])
    return replace(transfer, answered=1, flow_seconds=d.any_time())


def flood(d: Draws, to_group: bool) -> list[Activity]:
    spread, either, protocol = d.spread, d.either, d.protocol()
    if to_group:
        flows = spread(1500, 8000)
        return [d.datagrams(either(UDP, ICMP), flows, spread(1, flows), 1, 0, d.within(flows, 150))]
    kind = d.rng.integers(8)
    if kind <= 2:  # forged sources or reflectors, with up to three vectors
        flows = either(spread(45 * d.scale, 400 * d.scale), spread(45 * d.scale, 12_000 * d.scale))
        seconds, vectors = d.within(flows, 4), []
        for share in d.rng.dirichlet([1] * either(1, 1, 2, 3)):
            count, protocol = max(1, round(share * flows)), d.protocol()
            answered = either(0, 0, d.rng.uniform(0, 0.5 if protocol == UDP and flows < 600 else 1))
            requests, sources = (
                either(1, 1, spread(1, max(1, 4000 / flows))),
                either(count, spread(count / 3, count)),
            )
            vectors.append(d.datagrams(protocol, count, sources, requests, answered, seconds))
        return vectors
    if kind == 3:  # a few sources, with a new port for each packet
        protocol, least = either((TCP, 70), (TCP, 70), (UDP, 120))
        flows = spread(least * d.scale, 12_000)
        seconds, answered = d.within(flows, 8 if protocol == TCP else 130), either(0, d.rng.random())
        return [d.datagrams(protocol, flows, either(1, spread(1, 20)), either(1, 1, 2), answered, seconds)]
    if kind == 4:  # whole connections from a few sources
        flows = either(spread(70, 400), spread(70, 3000))
        talks = d.talks(flows, either(1, spread(1, 4)), spread(1, 4), d.within(flows, 35), TCP)
        return [replace(talks, opens=True, answered=1, failing=either(0, d.rng.uniform(0, 0.8)))]
    if kind == 5:  # and from many
        flows = spread(600 * d.scale, 3000 * d.scale)
        talks = d.talks(flows, spread(5, flows), spread(1, 3), d.within(flows, 60))
        return [replace(talks, opens=True, failing=either(0, d.rng.uniform(0, 0.8)))]
    flows = either(1, 1, spread(1, 40))  # one flow, or a few
    if kind == 6 and d.chance(0.5):
        requests = spread(4500 * d.scale, 20_000 * d.scale)
        storm = replace(d.talks(flows, spread(1, flows), requests // flows, 0.1), answered=1)
        small = {"request_bytes": spread(6, 200), "reply_bytes": spread(6, 260)}
        return [replace(storm, flow_seconds=d.within(requests, 450), **small)]  # type: ignore[arg-type]
    storm = d.datagrams(protocol, flows, spread(1, flows), 1, either(0, 0, protocol in (ICMP, TCP)), 0.1)
    least, rate = (200, 20) if protocol == ICMP else (500, 300)
    if protocol == TCP:
        least, rate = (6000, 600) if storm.flags in (ACK, PSH | ACK) else (150, 15)
    requests = spread(least * d.scale, 30_000 * d.scale)
    return [replace(storm, requests=requests // flows, flow_seconds=d.within(requests, rate))]
