"""The command line of `calibrate` and `detect`. Each imports what it needs when it runs."""

import argparse
import json
import signal
import threading


def run_calibrate(arguments: argparse.Namespace, flags: list[str]) -> str:
    from fedlightning.detection.calibration import calibrate

    options = {"alerts_per_day": arguments.budget, "rotated": arguments.rotated, "all_normal": arguments.all_normal}
    found = calibrate(arguments.detector, arguments.inputs, **options)
    text = (
        "The threshold is {threshold:.10g}. In these {hours:,.2f} hours it gives {alerts:,} alert(s), "
        "against {alerts_uncalibrated:,} uncalibrated."
    )
    if found["validation_recall"] is not None:
        text += " It flags {validation_recall:.0%} of the validation attacks."
    return json.dumps(found, indent=2) if arguments.json else text.format(**found)


def run_detect(arguments: argparse.Namespace, flags: list[str]) -> str:
    stop, signals = threading.Event(), (signal.SIGINT, signal.SIGTERM)
    before = [signal.signal(number, lambda *_: stop.set()) for number in signals]
    try:
        from fedlightning.detection.alerts import detect

        options = {"scores": arguments.scores, "rotated": arguments.rotated, "stop": stop}
        for alert in detect(arguments.detector, arguments.inputs, **options):
            print(json.dumps(alert), flush=True)
    finally:
        for number, handler in zip(signals, before, strict=True):
            signal.signal(number, handler)
    return ""


def add_arguments(calibrate: argparse.ArgumentParser, detect: argparse.ArgumentParser) -> None:
    for command in (calibrate, detect):
        command.add_argument("detector", metavar="DIR", help="what export wrote")
    calibrate.add_argument("inputs", nargs="+", metavar="CAPTURE", help="benign captures, or folders of rotated ones")
    calibrate.add_argument(
        "--alerts-per-day", dest="budget", type=float, default=1.0, metavar="N", help="the budget of false alerts (1)"
    )
    calibrate.add_argument(
        "--all-normal", action="store_true", help="all in the captures is normal: meet the budget, whatever that misses"
    )
    detect.add_argument("inputs", nargs="+", metavar="INPUT", help="captures, folders of rotated ones, - or tables")
    detect.add_argument("--scores", metavar="OUT.csv", help="write a row for each window or table row")
    add_rotated(calibrate)
    add_rotated(detect)
    calibrate.add_argument("--json", action="store_true", help="print JSON")


def add_rotated(command: argparse.ArgumentParser) -> None:
    command.add_argument("--rotated", action="store_true", help="read the files as one capture, in order of time")
