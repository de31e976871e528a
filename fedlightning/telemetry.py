"""Keeps onnxruntime from storing a device id and uploading events, which it does by default."""

import os


def switch_off_telemetry() -> None:
    """onnxruntime reads this variable once, as it loads. torch.onnx, onnxscript and torchmetrics may each load it."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
