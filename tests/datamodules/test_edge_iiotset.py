import numpy as np
import pytest
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import balanced_accuracy_score
from sklearn.tree import DecisionTreeClassifier

from fedlightning.datamodules.sources.edge_iiotset import EdgeIIoTset
from fedlightning.errors import UserError
from fedlightning.traffic.windows.extract import WindowSettings
from tests.datamodules.miniature import counts, write_capture

DEVICES = "Distance Flame_Sensor Heart_Rate IR_Receiver Modbus phValue Soil_Moisture Sound_Sensor"
DEVICES += " Temperature_and_Humidity Water_Level"
NORMAL = [f"Normal traffic/{device}/{device}.pcap" for device in DEVICES.split()]
RELEASE = [f"Attack traffic/DDoS {kind} Flood Attacks.pcap" for kind in ("HTTP", "ICMP", "TCP SYN", "UDP")] + NORMAL
README = [f"Attack traffic/DDoS_{kind}_Flood_attack.pcap" for kind in ("HTTP", "ICMP", "TCP_SYN", "UDP")] + NORMAL


def write_release(root, names=RELEASE):
    """50 flows of one packet in each file, whose payload's size is the file's place in `names`."""
    for place, name in enumerate([*names, "Attack traffic/Backdoor_attack.pcap"]):
        write_capture(root / name, [(1e9 + i, "192.168.0.1", "192.168.0.128", 1000 + i, place) for i in range(50)])
    return root


@pytest.fixture(scope="module")
def plant():
    return EdgeIIoTset().load(seed=0)


@pytest.mark.parametrize("names", [RELEASE, README, [name.upper() for name in README]])
@pytest.mark.parametrize("given", [".", "Edge-IIoTset dataset"])
def test_the_official_files_fill_four_clients(tmp_path, names, given):
    write_release(tmp_path / "Edge-IIoTset dataset", names)
    data = EdgeIIoTset(str(tmp_path / given), WindowSettings(packets=4)).load(seed=0)
    # Each type has 50 windows, shared as in Table 2: of TCP's, client 3 gets 50 × 2,499 / 6,032.
    assert counts(data) == {
        "client-1": {"HTTP": 50, "ICMP": 9, "TCP": 5, "UDP": 6, "benign": 70},
        "client-2": {"ICMP": 40, "TCP": 23, "benign": 63},
        "client-3": {"TCP": 20, "benign": 20},
        "client-4": {"UDP": 43, "benign": 43},
    }
    places = data.x[:, 0, [feature.name for feature in data.features].index("udp_length")].astype(int) - 8
    labels = ["HTTP", "ICMP", "TCP", "UDP"] + ["benign"] * 10
    assert [labels[place] for place in places] == [data.label.names[code] for code in data.label.codes]
    assert set(places) == set(range(14))
    assert data.x.shape[1:] == (4, 20)
    assert not data.simulated
    assert any("scaled down from 31,664 to 392 windows" in warning for warning in data.warnings)


def test_an_incomplete_folder_lists_what_is_missing(tmp_path):
    write_release(tmp_path, RELEASE[1:-1])
    with pytest.raises(UserError) as error:
        EdgeIIoTset(str(tmp_path)).load(seed=0)
    assert [name for name in RELEASE if name in str(error.value)] == [RELEASE[0], RELEASE[-1]]


@pytest.mark.parametrize("path", ["", "absent", RELEASE[0]])
def test_a_wrong_path_never_falls_back(tmp_path, monkeypatch, path):
    monkeypatch.chdir(write_release(tmp_path))
    with pytest.raises(UserError, match=r"--data\.path") as error:
        EdgeIIoTset(path).load(seed=0)
    assert all(name in str(error.value) for name in RELEASE)


def test_both_spellings_at_once_are_an_error(tmp_path):
    write_release(tmp_path, [*RELEASE, README[0]])
    with pytest.raises(UserError, match="same capture"):
        EdgeIIoTset(str(tmp_path)).load(seed=0)


def test_the_simulated_plant_fills_table_2(plant):
    assert counts(plant) == {
        "client-1": {"HTTP": 685, "ICMP": 685, "TCP": 685, "UDP": 685, "benign": 2740},
        "client-2": {"ICMP": 2849, "TCP": 2848, "benign": 5697},
        "client-3": {"TCP": 2499, "benign": 2499},
        "client-4": {"UDP": 4896, "benign": 4896},
    }
    assert len(set(plant.group)) == len(set(zip(plant.group, plant.client.codes, strict=True)))
    assert plant.simulated
    assert all("simulated" in name for name in plant.origin.names)
    assert plant.warnings == ()


def test_the_seed_draws_the_sample(plant):
    np.testing.assert_array_equal(EdgeIIoTset().load(seed=0).x, plant.x)
    other = EdgeIIoTset().load(seed=1)
    assert counts(other) == counts(plant)
    assert 0.5 < np.isin(other.group, plant.group).mean() < 1


def held_out_score(model, values, plant):
    attack, held_out = plant.label.codes != plant.label.names.index("benign"), plant.group % 4 == 0
    model.fit(values[~held_out], attack[~held_out])
    return balanced_accuracy_score(attack[held_out], model.predict(values[held_out]))


def test_no_single_field_of_the_simulated_plant_gives_the_label_away(plant):
    views = {"packets in the window": plant.length}
    for feature, values in zip(plant.features, plant.x.transpose(2, 0, 1), strict=True):
        views |= {f"{feature.name} of packet {i}": column for i, column in enumerate(values.T)}
        real = np.where(np.arange(10) < plant.length[:, None], values, np.nan)
        summaries = (np.nanmean, np.nanmin, np.nanmax, np.nansum, np.nanstd)
        views |= {f"{feature.name}, {f.__name__}": f(real, axis=1) for f in summaries}
    tree = DecisionTreeClassifier(max_depth=3, random_state=0)
    scores = {name: held_out_score(tree, view[:, None], plant) for name, view in views.items()}
    assert {name: score for name, score in scores.items() if score >= 0.85} == {}


def test_the_fields_of_the_simulated_plant_together_separate_the_classes(plant):
    boosting = HistGradientBoostingClassifier(max_iter=40, learning_rate=0.3, random_state=0)
    assert held_out_score(boosting, plant.x.reshape(len(plant), -1), plant) >= 0.99
