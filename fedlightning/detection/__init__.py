"""The exported detector: its folder, alerts, calibration and drills. Nothing here imports torch."""
