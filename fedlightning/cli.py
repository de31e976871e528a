"""The command line. Each command imports what it needs when it runs, so that `--help` and `inspect` start at once."""

import argparse
import gc
import logging
import sys
from collections.abc import Sequence
from pathlib import Path

from fedlightning import display, report_command
from fedlightning.deployment import commands as deployment
from fedlightning.detection import commands as detection
from fedlightning.errors import RunFailed, UserError, require
from fedlightning.evaluation import commands as evaluation
from fedlightning.installs import missing_modules_explained
from fedlightning.simulation.launchers import leads

log = logging.getLogger("fedlightning")


def program() -> int:
    """`main` in a process of its own, which need not search the millions of objects that torch imports for garbage."""
    gc.set_threshold(100_000, 20, 100)
    if not set(sys.argv[1:2]) <= {
        "-h",
        "--help",
        "configs",
        "kits",
        "inspect",
        "calibrate",
        "detect",
    }:  # these draw nothing
        from fedlightning.runs.cache import redirect_matplotlib

        redirect_matplotlib()
    try:
        return main()
    finally:
        if "triton" not in sys.modules:  # its bindings would report what is not collected as leaks
            gc.freeze()


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. Results go to stdout, notes to stderr, a user's mistake gives status 2, and a failed run 1."""
    handler = display.console()
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        with missing_modules_explained():
            return _run(argv)
    except BrokenPipeError:  # while the help is printed
        sys.stdout = None
        return 0
    except (UserError, OSError) as error:
        log.error("error: %s", error)
        return 2
    except RunFailed as error:
        log.error("error: %s", error)
        return 1
    except KeyboardInterrupt:
        return 130
    finally:
        log.removeHandler(handler)


def _run(argv: Sequence[str] | None) -> int:
    arguments, flags = _parser().parse_known_args(argv)
    name = arguments.name
    require(not flags or "data_path" in arguments, f"{name} does not know {' '.join(flags)}. See {name} --help.")
    if getattr(arguments, "data_path", None) is not None:
        flags.append(f"--data.path={arguments.data_path}")
    encoding = sys.stdout.encoding or "utf-8"
    try:
        if result := arguments.command(arguments, flags):
            print(result.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:  # the reader has seen enough, as `head` does
        sys.stdout = None
    return getattr(arguments, "status", 0)


def _fit(arguments: argparse.Namespace, flags: list[str]) -> str:
    from fedlightning.api import fit
    from fedlightning.config.files import dump_config
    from fedlightning.config.reading import load_config

    config, allow_import = arguments.config, arguments.allow_import
    if arguments.print_config:
        return dump_config(load_config(config, flags, allow_import)[1]).rstrip()
    if not leads():
        log.setLevel(logging.ERROR)
    metrics = fit(config, flags, out=arguments.out, resume=arguments.resume, allow_import=allow_import)
    return display.scores_table(metrics) if metrics else ""


def _prepare(arguments: argparse.Namespace, flags: list[str]) -> str:
    from fedlightning.api import prepare

    clients = prepare(arguments.config, flags, allow_import=arguments.allow_import)
    corner = "simulated" if clients.dataset.simulated else "client"
    parts = ["\n".join(map(display.printable, clients.dataset.details))]
    for counts in (clients.label_counts(), clients.split_counts()):
        rows = [[corner, *counts.columns], *counts.itertuples(), ["all", *counts.sum().tolist()]]
        parts.append(display.table(rows))
    return "\n\n".join(filter(None, parts))


def _export(arguments: argparse.Namespace, flags: list[str]) -> str:
    from fedlightning.runs.export import export

    options = {name: getattr(arguments, name) for name in ("benign", "client", "allow_import")}
    return str(export(arguments.run, arguments.out, **options))


def _sweep(arguments: argparse.Namespace, flags: list[str]) -> str:
    from fedlightning.reports.formats import as_text
    from fedlightning.reports.tables import global_table, search_table
    from fedlightning.studies.sweep import sweep

    options = {name: getattr(arguments, name) for name in ("out", "base", "seeds", "allow_import")}
    results = sweep(arguments.config, flags, **options)
    for name, reason in results.missing.items():
        log.error("%s failed: %s", name, reason)
        arguments.status = 1
    if not results.search:
        return as_text(global_table(results))
    parts = [as_text(search_table(results)), display.printable(results.search.sentence)]
    return "\n\n".join(parts + ([as_text(global_table(results))] if any(row.runs for row in results.rows) else []))


def _configs(arguments: argparse.Namespace, flags: list[str]) -> str:
    from fedlightning.config.files import copy_configs, shipped_configs

    return str(copy_configs(arguments.out)) if arguments.out else "\n".join(shipped_configs())


def _inspect(arguments: argparse.Namespace, flags: list[str]) -> str:
    from fedlightning.traffic.capture.inspection import inspect, render_json, render_text

    summaries = inspect(arguments.captures, arguments.rotated, arguments.packets, arguments.modbus_ports)
    for summary in summaries:
        for warning in summary.warnings:
            log.warning("%s", warning)
    return render_json(summaries) if arguments.json else render_text(summaries)


def _ports(text: str) -> list[int]:
    """From `502,5020`, or from a setting's form `[502, 5020]`."""
    try:
        return [int(port) for port in text.strip("[]").split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError("give port numbers, such as 502,5020") from None


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "fedlightning", description="Federated intrusion detection for industrial networks."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(command: object, name: str, summary: str, add_help: bool = True) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=summary, description=summary, add_help=add_help, allow_abbrev=False)
        subparser.set_defaults(command=command, name=name)
        return subparser

    fit = add(_fit, "fit", "prepare the data, train a model across the clients, and test it", add_help=False)
    prepare = add(_prepare, "prepare", "build the cache, and show each client's samples", add_help=False)
    test = add(evaluation.run_test, "test", "score a run's best model, on its own test data or on other data")
    predict = add(evaluation.run_predict, "predict", "write a run's predictions, a row for each sample")
    importance = add(evaluation.run_importance, "importance", "show which features a run's model relies on")
    sweep = add(_sweep, "sweep", "run a study: methods, settings and seeds side by side, with a report")
    report = add(report_command.run_report, "report", "write the page, tables and plots of a run or a study")
    inspect = add(_inspect, "inspect", "show what packet captures hold")
    export = add(_export, "export", "write a run's model as a detector")
    calibrate = add(detection.run_calibrate, "calibrate", "learn a site's baseline and threshold from benign captures")
    detect = add(
        detection.run_detect, "detect", "print alerts, as JSON lines, for captures, a growing folder, a pipe or tables"
    )
    kits = add(deployment.run_kits, "kits", "issue the identities of a coordinator and its sites")
    serve = add(deployment.run_serve, "serve", "coordinate a federation of real sites", add_help=False)
    join = add(deployment.run_join, "join", "train with other sites, on data that stay here")
    evaluation.add_arguments(test, predict, importance)
    report_command.add_arguments(report)
    detection.add_arguments(calibrate, detect)
    deployment.add_arguments(kits, serve, join)

    configs = add(_configs, "configs", "list the shipped configs and studies, which --config finds by name")
    configs.add_argument("--out", metavar="DIR", help="copy them into this folder")

    for command in (fit, prepare, serve):
        command.add_argument("-h", "--help", action=_HelpWithSettings, nargs=0, help="show this, and every setting")
        command.add_argument("--config", required=True, metavar="FILE", help="the settings; any of them is a flag too")
        for component in ("data", "partition", "model", "strategy"):
            command.add_argument(f"--{component}.help", action=_HelpWithSettings, help=argparse.SUPPRESS)
    for command in (fit, serve):
        command.add_argument("--out", metavar="DIR", help="the run folder, in place of logs/NAME/version_N")
        command.add_argument(
            "--resume", action="store_true", help="continue the run in --out, or the newest of this name"
        )
    fit.add_argument("--print_config", action="store_true", help="print the resolved settings, and stop")
    export.add_argument("run", metavar="RUN", help="a run folder")
    export.add_argument("--out", required=True, metavar="DIR", help="the detector's folder, new or empty")
    export.add_argument("--benign", metavar="CLASS", help="the class that is no attack, if not benign, normal or 0")
    export.add_argument("--client", metavar="NAME", help="take this client's own model, from a personalised run")
    sweep.add_argument("--config", required=True, metavar="FILE", help="the study; any setting of fit is a flag too")
    sweep.add_argument("--out", metavar="DIR", help="the study folder, in place of logs/STUDY/BASE")
    sweep.add_argument("--base", metavar="FILE", help="the config that the methods change, in place of the study's")
    sweep.add_argument("--seeds", type=int, metavar="N", help="how many seeds to run, in place of the study's number")
    sweep.epilog = "--devices N does N runs at a time. Repeating the command does only the runs that are missing."
    for command in (fit, prepare, test, predict, importance, sweep, serve, join):
        command.add_argument("--data.path", dest="data_path", metavar="PATH", help="where the data lie")
    for command in (fit, prepare, test, predict, importance, sweep, export, serve, join):
        command.add_argument(
            "--allow-import", action="append", default=[], metavar="PACKAGE", help="let the config name its classes"
        )
    inspect.add_argument("captures", nargs="+", metavar="CAPTURE", help="pcap or pcapng files, or folders of them")
    detection.add_rotated(inspect)
    inspect.add_argument(
        "--modbus_ports", type=_ports, default=[502], metavar="PORT,...", help="the TCP ports of Modbus, if not 502"
    )
    inspect.add_argument("--packets", type=Path, metavar="OUT.csv", help="write a row for each used packet")
    inspect.add_argument("--json", action="store_true", help="print JSON")
    return parser


class _HelpWithSettings(argparse.Action):
    """The settings' help comes from their classes, which take seconds to import."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: object, name: object, flag: str | None = None
    ) -> None:
        from fedlightning.config.reading import print_settings

        if name:
            print_settings(str(flag), str(name))
        else:
            parser.print_help()
            print_settings()
        sys.exit(0)
