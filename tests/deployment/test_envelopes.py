import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedlightning.deployment import envelopes
from fedlightning.deployment.envelopes import ANSWER, REQUEST, Fault, Header, Message, Unreadable, seal, unseal
from fedlightning.errors import UserError


def answer(kit, payload=b"payload", kind=ANSWER):
    header = Header(kind, kit.name, "coordinator", kit.roster_fingerprint, "run", 5, 7, "00")
    return header, seal(kit, header, payload)


def fault_of(kit, data):
    with pytest.raises(Unreadable) as caught:
        unseal(kit, data)
    return caught.value.fault


@given(st.binary())
def test_a_message_comes_back_whole(federation, payload):
    header, data = answer(federation["A"], payload)
    assert unseal(federation["coordinator"], data) == Message(header, payload)


def test_every_cut_is_half_copied_and_every_changed_byte_is_caught(federation):
    _, data = answer(federation["A"])
    assert {fault_of(federation["coordinator"], data[:cut]) for cut in range(len(data))} == {Fault.HALF_COPIED}
    for index in range(len(data)):
        fault = fault_of(federation["coordinator"], data[:index] + bytes([data[index] ^ 1]) + data[index + 1 :])
        assert fault is Fault.ALTERED or index < data.index(b"payload")


@given(st.binary() | st.sampled_from([b"[]", b"{}", b"null", b'{"kind": 1}', b"[" * 4000]))
def test_any_header_is_only_ever_malformed(federation, text):
    data = b"FEDLIGHT\0\1" + len(text).to_bytes(2) + bytes(8) + text + b"s" * 64
    assert fault_of(federation["A"], data) is Fault.MALFORMED


def test_a_site_cannot_send_a_request(federation):
    assert fault_of(federation["B"], answer(federation["A"], kind=REQUEST)[1]) is Fault.MALFORMED


def test_the_limit_binds_sender_and_reader(federation, monkeypatch):
    _, data = answer(federation["A"], bytes(101))
    monkeypatch.setattr(envelopes, "MAX_PAYLOAD_BYTES", 100)
    assert fault_of(federation["coordinator"], data[:20]) is Fault.OVERSIZED
    with pytest.raises(UserError, match="oversized"):
        answer(federation["A"], bytes(101))
