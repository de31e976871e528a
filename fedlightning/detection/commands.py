"""The command line of `calibrate` and `detect`. Each imports what it needs when it runs."""

import argparse
import json
import signal
import sys
import threading
from contextlib import ExitStack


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
    text += " The baseline has {conversations:,} conversations, {new_conversations:,} of them new."
    return json.dumps(found, indent=2) if arguments.json else text.format(**found)


def run_detect(arguments: argparse.Namespace, flags: list[str]) -> str:
    stop, reload = threading.Event(), threading.Event()
    events: dict[int, threading.Event] = {signal.SIGINT: stop, signal.SIGTERM: stop}
    if hasattr(signal, "SIGHUP") and (arguments.follow or arguments.inputs == ["-"]):
        events[signal.SIGHUP] = reload
    with ExitStack() as stack:
        for number in events:
            stack.callback(signal.signal, number, signal.signal(number, lambda caught, _: events[caught].set()))
        from fedlightning.detection.alerts import detect
        from fedlightning.detection.eve import as_eve

        syslog = None
        if arguments.syslog:
            from fedlightning.detection.syslog import Syslog

            syslog = stack.enter_context(Syslog(arguments.syslog))
        options = {
            name: getattr(arguments, name) for name in ("scores", "rotated", "follow", "state", "report", "sensor")
        }
        for alert in detect(arguments.detector, arguments.inputs, **options, stop=stop, reload=reload):
            line = json.dumps(as_eve(alert) if arguments.format == "eve" else alert)
            if syslog:
                syslog.send(alert, line)
            sys.stdout.write(line + "\n")  # in one piece, so that a kill leaves no half line
            sys.stdout.flush()
    if syslog and syslog.undelivered:
        arguments.status = 2
    return ""


def add_arguments(calibrate: argparse.ArgumentParser, detect: argparse.ArgumentParser) -> None:
    for command in (calibrate, detect):
        command.add_argument("detector", metavar="DIR", help="what export wrote")
    calibrate.add_argument("inputs", nargs="+", metavar="CAPTURE", help="benign captures, or folders of rotated ones")
    calibrate.add_argument(
        "--alerts-per-day", dest="budget", type=float, default=1.0, metavar="N", help="the budget of false alerts (1)"
    )
    calibrate.add_argument(
        "--all-normal", action="store_true", help="all in the captures is normal: learn its bursts too"
    )
    detect.add_argument("inputs", nargs="+", metavar="INPUT", help="captures, folders of rotated ones, - or tables")
    detect.add_argument("--scores", metavar="OUT.csv", help="write a row for each window or table row")
    detect.add_argument(
        "--follow", action="store_true", help="read a folder as it grows, and go on there after a restart"
    )
    detect.add_argument(
        "--state", metavar="DIR", help="where --follow keeps its place, if not in the detector's folder"
    )
    detect.add_argument("--format", choices=("json", "eve"), default="json", help="our own lines, or Suricata's EVE")
    detect.add_argument("--syslog", metavar="ADDRESS", help="also send to HOST[:PORT], tcp://HOST[:PORT] or /dev/log")
    detect.add_argument("--report", metavar="OUT.html", help="write a page with the traffic and its incidents")
    detect.add_argument("--sensor", metavar="NAME", help="this sensor's name in alerts, if not the host's")
    add_rotated(calibrate)
    add_rotated(detect)
    calibrate.add_argument("--json", action="store_true", help="print JSON")


def add_rotated(command: argparse.ArgumentParser) -> None:
    command.add_argument("--rotated", action="store_true", help="read the files as one capture, in order of time")
