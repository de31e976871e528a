"""Telling from a file's first rows whether it is one of the data sets with a shipped schema."""

from collections.abc import Sequence
from dataclasses import replace

from fedlightning.tables.names import name_key
from fedlightning.tables.schema import Schema, load_schema

_KDD = ("num_outbound_cmds", "srv_serror_rate", "dst_host_srv_diff_host_rate")
_CIC = ("Flow IAT Mean", "CWE Flag Count")
_SCADA = ("comm_read_function", "resp_write_fun", "crc_rate")
# Columns that a release's header has all of. The first match counts.
SIGNATURES = (
    ("cicddos2019", (*_CIC, "Inbound")),
    ("cicddos2019", (*_CIC, "SimillarHTTP")),
    ("cicddos2019", (*_CIC, "Fwd Packets Length Total", "Fwd Act Data Packets")),
    ("edge_iiotset", ("mbtcp.trans_id", "mqtt.conflag.cleansess", "dns.retransmit_request_in", "http.tls_port")),
    ("nsl_kdd", (*_KDD, "difficulty")),
    ("kdd", _KDD),
    ("scada_gas", (*_SCADA, "deadband", "solenoid")),
    ("scada_water", (*_SCADA, "HH", "LL")),
    ("toniot", ("src_ip_bytes", "dns_qclass", "ssl_resumed", "weird_addl")),
)
# These have no header, and go by their width. 41 columns are KDD's without the label.
_KDD_WIDTHS = {41: "kdd", 42: "kdd", 43: "nsl_kdd"}
_KDD_FLAGS = {"OTH", "REJ", "RSTO", "RSTOS0", "RSTR", "S0", "S1", "S2", "S3", "SF", "SH"}


def recognise(first_rows: Sequence[Sequence[str]]) -> tuple[str, Schema] | None:
    """The shipped schema that fits, with its name. Columns without a header also answer to `column_1` and so on."""
    for row in first_rows:
        keys = set(map(name_key, row))
        for name, signature in SIGNATURES:
            if keys.issuperset(map(name_key, signature)):
                return name, load_schema(name)
    row = first_rows[0] if first_rows else ()
    if len(row) in _KDD_WIDTHS and row[1] in ("tcp", "udp", "icmp") and row[3] in _KDD_FLAGS:
        name = _KDD_WIDTHS[len(row)]
        schema = load_schema(name)
        numbered = {f"column_{position}": column for position, column in enumerate(schema.columns, 1)}
        return name, replace(schema, rename=schema.rename | numbered)
    return None
