"""The headers around an IP packet: link layers, tags, MPLS, PPPoE, and the tunnels that mirror ports use.

Each function takes a frame and a position in it, and returns what comes next (an EtherType or one of the kinds below)
and where.
"""

from typing import Any

import numpy as np

from fedlightning.traffic.capture.compiled import inner, mix, read
from fedlightning.traffic.capture.packets import UDP

# tcpdump.org's LINKTYPE numbers. Raw IP was written as 12 or 14 before it had one.
LINK_NULL, LINK_ETHERNET, LINK_PPP, LINK_LOOP, LINK_SLL, LINK_NFLOG, LINK_SLL2 = 0, 1, 9, 108, 113, 239, 276
LINK_NETANALYZER, LINK_NETANALYZER_TRANSPARENT = 240, 241
LINKS_RAW = (12, 14, 101, 228, 229)
LINK_NAMES = dict.fromkeys(LINKS_RAW, "raw IP") | {
    LINK_NULL: "loopback",
    LINK_LOOP: "loopback",
    LINK_ETHERNET: "Ethernet",
    LINK_PPP: "PPP",
    LINK_SLL: "Linux cooked",
    LINK_SLL2: "Linux cooked v2",
    LINK_NFLOG: "NFLOG",
    LINK_NETANALYZER: "netANALYZER",
    LINK_NETANALYZER_TRANSPARENT: "netANALYZER",
}

IPV4, IPV6, ETHERNET, PPP, PPPOE, ERSPAN_2, ERSPAN_3 = 0x0800, 0x86DD, 0x6558, 0x880B, 0x8864, 0x88BE, 0x22EB
VLANS, MPLS = (0x8100, 0x88A8, 0x9100, 0x9200), (0x8847, 0x8848)
SHORT_TAGS = (0x8926, 0x892F, 0xF1C1)  # VN-Tag, HSR and 802.1CB: four bytes, then an EtherType
LONG_TAGS = (0x893F, 0x8909)  # 802.1BR and Cisco's metadata: six bytes, then an EtherType
ARP, GOOSE, SAMPLED_VALUES, PROFINET, ETHERCAT, POWERLINK = 0x0806, 0x88B8, 0x88BA, 0x8892, 0x88A4, 0x88AB
INDUSTRIAL = (GOOSE, SAMPLED_VALUES, PROFINET, ETHERCAT, POWERLINK)
BACKBONE, MACSEC = 0x88E7, 0x88E5  # 802.1ah and 802.1AE
MAX_LLC_LENGTH = 1500  # an EtherType up to this is a length, and an LLC header follows
ANY_IP, OTHER, UNKNOWN_LINK, NO_TUNNEL = -1, -2, -3, -4
LLC, NO_ETHERNET = 0, -1  # in place of an EtherType, and of the place of an Ethernet header

FIRST_BYTE = (0, 1)
ETHERNET_BYTES, ETHERNET_DST, ETHERNET_TYPE, EVERY_HOST = 14, (0, 6), (12, 2), 0xFFFFFFFFFFFF
ETHERNET_SRC, SLL_SRC, SLL2_SRC, STREAM_ID = (6, 6), (6, 6), (12, 6), (0, 2)
ARP_KIND, ARP_SENDER, ARP_TARGET = (2, 6), (14, 4), (24, 4)
ARP_REQUEST = 0x0800_06_04_0001  # for IPv4, with addresses of six and four bytes
SHORT_TAG_BYTES, LONG_TAG_BYTES, LAST_TYPE, BACKBONE_BYTES = 6, 8, (-2, 2), 4
NETANALYZER_BYTES, PREAMBLE_BYTES = 4, 8
MAX_UNKNOWN_HEADER_BYTES, TYPE_AND_VERSION = 48, (0, 3)
VLAN_BYTES, VLAN_TAG, VLAN_TYPE, VLAN_ID_MASK = 4, (0, 2), (2, 2), 0x0FFF
SNAP_BYTES, SNAP_PREFIX, SNAP_TYPE, SNAP_ETHERNET_PREFIX = 8, (0, 6), (6, 2), 0xAAAA03000000
MPLS_BYTES, MPLS_ENTRY, MPLS_BOTTOM, PSEUDOWIRE_WORD_BYTES = 4, (0, 4), 0x100, 4
PPPOE_BYTES, PPP_WORD, PPP_FRAMING, PPP_IPV4, PPP_IPV6 = 6, (0, 2), 0xFF03, 0x21, 0x57
SLL_BYTES, SLL_TYPE, SLL2_BYTES, SLL2_TYPE = 16, (14, 2), 20, (0, 2)
SLL_DIRECTION, SLL2_DIRECTION, SLL_BROADCAST = (0, 2), (10, 1), 1
LOOPBACK_BYTES, LOOPBACK_FAMILY = 4, (0, 4)
IP_FAMILIES = (2, 10, 23, 24, 28, 30)  # AF_INET, and AF_INET6 as each system numbers it
NFLOG_BYTES, NFLOG_ITEM_BYTES, NFLOG_LENGTH, NFLOG_TYPE, NFLOG_PAYLOAD = 4, 4, (0, 2), (2, 2), 9

IP_IN_IP, IPV6_IN_IP, GRE = 4, 41, 47
GRE_WORD_BYTES, GRE_FLAGS, GRE_TYPE, GRE_KEY = 4, (0, 2), (2, 2), (0, 4)
GRE_HAS_CHECKSUM, GRE_HAS_KEY, GRE_HAS_SEQUENCE, GRE_ROUTING_OR_VERSION = 0x8000, 0x2000, 0x1000, 0x4007
ERSPAN_2_BYTES, ERSPAN_3_BYTES, ERSPAN_SESSION, ERSPAN_SESSION_MASK = 8, 12, (2, 2), 0x03FF
ERSPAN_3_FLAGS, ERSPAN_3_HAS_EXTRA, ERSPAN_3_EXTRA_BYTES = (10, 2), 0x0001, 8
ERSPAN_3_FRAME_TYPE, ERSPAN_3_IP_FRAME = 0x7C00, 0x0800
UDP_DST_PORT = (2, 2)
# VXLAN's fields, counted from the UDP header.
VXLAN_BYTES, VXLAN_FLAGS, VXLAN_ID, VXLAN_RESERVED = 16, (8, 1), (12, 3), (15, 1)
VXLAN_PORT, VXLAN_HAS_ID, VXLAN_HAS_POLICY = 4789, 0x08, 0x80
# TZSP's fields, counted from the UDP header. Tags follow: padding and the end are one byte, and others have a length.
TZSP_BYTES, TZSP_HEADER, TZSP_TAG_LENGTH = 12, (8, 4), (1, 1)
TZSP_PORT, TZSP_PADDING, TZSP_END = 37008, 0, 1
TZSP_ETHERNET = (0x01000001, 0x01010001)  # version 1, a received or a sent frame, Ethernet
TUNNEL_ID = 1 << 32  # keeps a tunnel's id apart from a VLAN's in the scope


@inner
def open_link(frame: np.ndarray, link_type: int, packet: Any) -> tuple[int, int]:
    if link_type == LINK_ETHERNET:
        return ETHERNET, 0
    if link_type == LINK_SLL:
        packet["broadcast"] = read(frame, 0, SLL_DIRECTION) == SLL_BROADCAST
        return read(frame, 0, SLL_TYPE), SLL_BYTES
    if link_type == LINK_SLL2:
        packet["broadcast"] = read(frame, 0, SLL2_DIRECTION) == SLL_BROADCAST
        return read(frame, 0, SLL2_TYPE), SLL2_BYTES
    if link_type in LINKS_RAW:
        return ANY_IP, 0
    if link_type == LINK_PPP:
        return PPP, 0
    if link_type in (LINK_NULL, LINK_LOOP):
        family = read(frame, 0, LOOPBACK_FAMILY)  # in the byte order of the host that captured it
        return ANY_IP if (family | family >> 24) & 0xFF in IP_FAMILIES else OTHER, LOOPBACK_BYTES
    if link_type == LINK_NFLOG:
        return _open_nflog(frame)
    if link_type == LINK_NETANALYZER:
        return ETHERNET, NETANALYZER_BYTES
    if link_type == LINK_NETANALYZER_TRANSPARENT:
        return ETHERNET, NETANALYZER_BYTES + PREAMBLE_BYTES
    return UNKNOWN_LINK, 0


@inner
def _open_nflog(frame: np.ndarray) -> tuple[int, int]:
    at = NFLOG_BYTES
    while at + NFLOG_ITEM_BYTES <= len(frame):
        # Items are in the host's byte order; their type is below 256, which tells it.
        kind, length = read(frame, at, NFLOG_TYPE), read(frame, at, NFLOG_LENGTH)
        if kind > 0xFF:
            kind, length = kind >> 8, length >> 8 | (length & 0xFF) << 8
        if kind == NFLOG_PAYLOAD:
            return ANY_IP, at + NFLOG_ITEM_BYTES
        if length < NFLOG_ITEM_BYTES:
            break
        at += length + -length % 4
    return OTHER, 0


@inner
def find_ip(frame: np.ndarray, kind: int, at: int, packet: Any) -> tuple[int, int, int]:
    """Pass every header before IP, folding VLAN ids into the packet's scope.

    A place beyond the frame's end means that the frame was cut short. Also gives the last Ethernet header's place.
    """
    ethernet_at = NO_ETHERNET
    while kind != IPV4 and kind != IPV6 and at <= len(frame):
        if kind == ETHERNET:
            packet["broadcast"] = read(frame, at, FIRST_BYTE) == 0xFF and read(frame, at, ETHERNET_DST) == EVERY_HOST
            kind, ethernet_at, at = read(frame, at, ETHERNET_TYPE), at, at + ETHERNET_BYTES
        elif kind in VLANS:
            vlan = read(frame, at, VLAN_TAG) & VLAN_ID_MASK
            if vlan:  # 0 is no VLAN: the tag carries only a priority
                packet["scope"], packet["vlan"] = mix(packet["scope"], vlan), vlan
            kind, at = read(frame, at, VLAN_TYPE), at + VLAN_BYTES
        elif kind in SHORT_TAGS or kind in LONG_TAGS:
            at += SHORT_TAG_BYTES if kind in SHORT_TAGS else LONG_TAG_BYTES
            kind = read(frame, at, LAST_TYPE)
        elif kind == BACKBONE:
            kind, at = ETHERNET, at + BACKBONE_BYTES
        elif kind in MPLS:
            bottom, at = read(frame, at, MPLS_ENTRY) & MPLS_BOTTOM, at + MPLS_BYTES
            if bottom and read(frame, at, FIRST_BYTE) >> 4 == 0:
                kind, at = ETHERNET, at + PSEUDOWIRE_WORD_BYTES
            elif bottom:
                kind = ANY_IP
        elif kind == PPPOE:
            kind, at = PPP, at + PPPOE_BYTES
        elif kind == PPP:
            kind, at = _open_ppp(frame, at)
        elif kind == ANY_IP:
            version = read(frame, at, FIRST_BYTE) >> 4
            kind = IPV4 if version == 4 else IPV6 if version == 6 else OTHER
        elif 0 <= kind <= MAX_LLC_LENGTH and read(frame, at, SNAP_PREFIX) == SNAP_ETHERNET_PREFIX:
            kind, at = read(frame, at, SNAP_TYPE), at + SNAP_BYTES
        else:
            break
    return kind, at, ethernet_at


@inner
def describe_frame(frame: np.ndarray, link_type: int, kind: int, at: int, ethernet_at: int, packet: Any) -> None:
    """Fill in a frame without IP, from what `find_ip` gave. `PACKET` says which field holds what."""
    src = dst = 0
    if ethernet_at != NO_ETHERNET:
        src, dst = read(frame, ethernet_at, ETHERNET_SRC), read(frame, ethernet_at, ETHERNET_DST)
    elif link_type in (LINK_SLL, LINK_SLL2):
        src = read(frame, 0, SLL_SRC if link_type == LINK_SLL else SLL2_SRC)
    asks = kind == ARP and read(frame, at, ARP_KIND) == ARP_REQUEST
    packet["src_high"], packet["src_low"] = read(frame, at, ARP_SENDER) if asks else 0, src
    packet["dst_high"], packet["dst_low"] = read(frame, at, ARP_TARGET) if asks else 0, dst
    stream = read(frame, at, STREAM_ID) if kind in (GOOSE, SAMPLED_VALUES, PROFINET) else 0
    ether_type = kind if kind > MAX_LLC_LENGTH else LLC
    packet["src_port"], packet["dst_port"] = stream, ether_type
    packet["ip_version"] = packet["protocol"] = packet["ip_flags"] = 0  # a tunnel around it has set them
    ends = mix(mix(mix(mix(packet["scope"], src), dst), packet["src_high"]), packet["dst_high"])
    packet["flow"] = mix(ends, ether_type << 16 | stream)


@inner
def hides_ip(frame: np.ndarray, kind: int, at: int) -> bool:
    """Whether a header at which `find_ip` gave up is encrypted, or has what looks like IP behind it."""
    if kind in INDUSTRIAL:  # their measurements may be any bytes
        return False
    for start in range(at, at + MAX_UNKNOWN_HEADER_BYTES):
        following = read(frame, start, TYPE_AND_VERSION)
        if following == IPV4 << 8 | 0x45 or following >> 4 == IPV6 << 4 | 6:
            return True
    return kind == MACSEC


@inner
def _open_ppp(frame: np.ndarray, at: int) -> tuple[int, int]:
    if read(frame, at, PPP_WORD) == PPP_FRAMING:
        at += PPP_WORD[1]
    size = 1 if read(frame, at, FIRST_BYTE) & 1 else 2  # an odd first byte is a compressed protocol field
    protocol = read(frame, at, (0, size))
    return IPV4 if protocol == PPP_IPV4 else IPV6 if protocol == PPP_IPV6 else OTHER, at + size


@inner
def open_tunnel(frame: np.ndarray, at: int, packet: Any) -> tuple[int, int]:
    """What the IP payload at `at` carries, or `NO_TUNNEL`. The tunnel's id goes into the packet's scope."""
    protocol = packet["protocol"]
    if protocol == UDP and read(frame, at, UDP_DST_PORT) == VXLAN_PORT:
        # A flood on random ports hits this one too, so the header has to look right.
        flags = read(frame, at, VXLAN_FLAGS) & ~VXLAN_HAS_POLICY
        if flags == VXLAN_HAS_ID and read(frame, at, VXLAN_RESERVED) == 0:
            packet["scope"] = mix(packet["scope"], TUNNEL_ID | read(frame, at, VXLAN_ID))
            return ETHERNET, at + VXLAN_BYTES
    elif protocol == UDP and read(frame, at, UDP_DST_PORT) == TZSP_PORT:
        if read(frame, at, TZSP_HEADER) in TZSP_ETHERNET:
            return _open_tzsp(frame, at)
    elif protocol == GRE:
        return _open_gre(frame, at, packet)
    elif protocol == IP_IN_IP:
        return IPV4, at
    elif protocol == IPV6_IN_IP:
        return IPV6, at
    return NO_TUNNEL, at


@inner
def _open_tzsp(frame: np.ndarray, at: int) -> tuple[int, int]:
    tag_at = at + TZSP_BYTES
    while tag_at < len(frame):
        tag = read(frame, tag_at, FIRST_BYTE)
        if tag == TZSP_END:
            return ETHERNET, tag_at + 1
        tag_at += 1 if tag == TZSP_PADDING else 2 + read(frame, tag_at, TZSP_TAG_LENGTH)
    return NO_TUNNEL, at


@inner
def _open_gre(frame: np.ndarray, at: int, packet: Any) -> tuple[int, int]:
    flags, kind = read(frame, at, GRE_FLAGS), read(frame, at, GRE_TYPE)
    if flags & GRE_ROUTING_OR_VERSION or kind not in (IPV4, IPV6, ETHERNET, MPLS[0], ERSPAN_2, ERSPAN_3):
        return NO_TUNNEL, at
    at += GRE_WORD_BYTES * (2 if flags & GRE_HAS_CHECKSUM else 1)
    if flags & GRE_HAS_KEY:
        packet["scope"] = mix(packet["scope"], TUNNEL_ID | read(frame, at, GRE_KEY))
        at += GRE_WORD_BYTES
    if flags & GRE_HAS_SEQUENCE:
        at += GRE_WORD_BYTES
    elif kind == ERSPAN_2:  # type I shares type II's number, and has neither a sequence number nor a header
        return ETHERNET, at
    if kind != ERSPAN_2 and kind != ERSPAN_3:
        return kind, at
    packet["scope"] = mix(packet["scope"], TUNNEL_ID | read(frame, at, ERSPAN_SESSION) & ERSPAN_SESSION_MASK)
    if kind == ERSPAN_2:
        return ETHERNET, at + ERSPAN_2_BYTES
    flags = read(frame, at, ERSPAN_3_FLAGS)
    at += ERSPAN_3_BYTES + (ERSPAN_3_EXTRA_BYTES if flags & ERSPAN_3_HAS_EXTRA else 0)
    return ANY_IP if flags & ERSPAN_3_FRAME_TYPE == ERSPAN_3_IP_FRAME else ETHERNET, at
