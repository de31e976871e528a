import pytest

from fedlightning.dataset import benign_class


@pytest.mark.parametrize(
    ("classes", "expected"),
    [
        (["DoS", "Normal"], "Normal"),
        (["1", "0"], "0"),
        (["Background", "Botnet", "Normal"], "Normal"),
        (["syn", "benign_traffic"], "benign_traffic"),
        (["DDoS", "BenignTraffic"], "BenignTraffic"),
        (["abnormal", "attack"], None),
    ],
)
def test_the_benign_class_goes_by_its_name(classes, expected):
    assert benign_class(classes) == expected
