"""The Edge-IIoTset captures, or the simulated plant in their place, as the four clients of FedDynST's Table 2."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path

from fedlightning.dataset import BENIGN, Dataset, Source
from fedlightning.errors import UserError
from fedlightning.synthetic.plant import RECORDINGS, plant_folder
from fedlightning.traffic.windows.extract import Capture, WindowSettings

from .folders import files_within
from .paper_clients import PaperClient, PaperTable, read_clients

TABLE_2 = PaperTable(
    "FedDynST's Table 2",
    (
        PaperClient(("HTTP", "ICMP", "TCP", "UDP"), 2740),
        PaperClient(("ICMP", "TCP"), 5697),
        PaperClient(("TCP",), 2499),
        PaperClient(("UDP",), 4896),
    ),
)

_FLOODS = {"HTTP": "HTTP", "ICMP": "ICMP", "TCP SYN": "TCP", "UDP": "UDP"}
_DEVICES = (
    "Distance",
    "Flame_Sensor",
    "Heart_Rate",
    "IR_Receiver",
    "Modbus",
    "phValue",
    "Soil_Moisture",
    "Sound_Sensor",
    "Temperature_and_Humidity",
    "Water_Level",
)
_LABELS = {
    **{f"Attack traffic/DDoS {flood} Flood Attacks.pcap": label for flood, label in _FLOODS.items()},
    **{f"Normal traffic/{device}/{device}.pcap": BENIGN for device in _DEVICES},
}


@dataclass
class EdgeIIoTset(Source):
    """The Edge-IIoTset captures, cut into the four clients of FedDynST's Table 2.

    Args:
        path: The `Edge-IIoTset dataset` folder, or the folder that holds it. Left out, the built-in simulated plant
            takes its place.
        window: How packets are cut into windows.
        attack_types: Give each attack type a class of its own, in place of the one class `attack`.
    """

    path: str | None = None
    window: WindowSettings = field(default_factory=WindowSettings)
    attack_types: bool = False

    def load(self, seed: int) -> Dataset:
        simulated = self.path is None
        captures = _simulated_captures() if self.path is None else _official_captures(self.path)
        dealt = replace(read_clients(captures, TABLE_2, self.window, seed), simulated=simulated)
        return dealt.with_attack_types() if self.attack_types else dealt


def _simulated_captures() -> list[Capture]:
    folder = plant_folder()
    return [Capture(files=(folder / file,), label=label, rules=(), name=file) for file, label, _ in RECORDINGS]


def _official_captures(path: str) -> list[Capture]:
    files = files_within(path, levels=4)
    found = {name: [file for file in files if _is_spelling_of(name, file)] for name in _LABELS}
    if missing := [name for name, matches in found.items() if not matches]:
        raise UserError(
            f"--data.path '{path}' is not a whole Edge-IIoTset folder. These files are wanted, and not there:\n"
            + "".join(f"  {name}\n" for name in missing)
            + "Give the folder 'Edge-IIoTset dataset', unpacked, or leave the path out to use the simulated plant."
        )
    for first, *others in found.values():
        if others:
            raise UserError(f"{first} and {others[0]} name the same capture. Keep only one of them under --data.path.")
    return [Capture(files=tuple(found[name]), label=label, rules=(), name=name) for name, label in _LABELS.items()]


def _is_spelling_of(name: str, file: Path) -> bool:
    """The release has `DDoS UDP Flood Attacks.pcap` where its own README has `DDoS_UDP_Flood_attack.pcap`."""
    wanted = Path(name).parts
    return _plain(wanted) == _plain(file.parts[-len(wanted) :])


def _plain(parts: tuple[str, ...]) -> list[str]:
    return [re.sub("[ _]", "", part.lower()).replace("attacks", "attack") for part in parts]
