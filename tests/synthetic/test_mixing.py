import numpy as np

from fedlightning.dataset import SIMULATED_LABELS
from fedlightning.synthetic.mixing import mixed_windows
from fedlightning.traffic.windows.extract import Caps, Capture, WindowSettings, extract
from fedlightning.traffic.windows.features import WITH_CONTEXT
from tests.detection.traffic import PLC, polling, write

NAMES = [feature.name for feature in WITH_CONTEXT]


def test_episodes_repeat_and_keep_the_flows_of_their_background(tmp_path):
    capture, window = Capture((write(tmp_path / "a.pcap", polling(60)),), "benign"), WindowSettings(context=True)
    mixed, real = mixed_windows("site", [capture], window, 60, 0), extract(capture, window, Caps(), 0)
    copy = Capture((write(tmp_path / "b.pcap", polling(60)),), "benign")
    assert np.array_equal(mixed.x, mixed_windows("site", [copy], window, 60, 0).x)
    assert mixed.label.names == SIMULATED_LABELS and np.isfinite(mixed.x).all()
    is_real = np.isin(mixed.group, real.group)
    assert is_real.any() and not mixed.label.codes[is_real].any()
    assert mixed.x[is_real, 0, NAMES.index("destination_flows")].max() > 40, f"no flood met the polls of {PLC}"
    assert mixed.x[mixed.label.codes == 1, 0, -1].mean() > 0.95
