"""The command line of `kits`, `serve` and `join`. Each imports what it needs when it runs."""

import argparse

from fedlightning import display


def run_kits(arguments: argparse.Namespace, flags: list[str]) -> str:
    from fedlightning.deployment.kits import kits

    return kits(**_options(arguments, "out sites request approve complete coordinator fingerprint days"))


def run_serve(arguments: argparse.Namespace, flags: list[str]) -> str:
    from fedlightning.deployment.coordinator import serve

    options = _options(arguments, "kit out exchange resume secure_aggregation quorum wait_seconds allow_import")
    return display.scores_table(serve(arguments.config, flags, **options))


def run_join(arguments: argparse.Namespace, flags: list[str]) -> str:
    from fedlightning.deployment.joining import join, preview

    options = _options(arguments, "kit out exchange secure_aggregation config allow_import")
    if arguments.preview:
        return preview(flags, **options)
    metrics = join(flags, **options, **_options(arguments, "disclose once"))
    return display.scores_table(metrics) if metrics else ""


def add_arguments(kits: argparse.ArgumentParser, serve: argparse.ArgumentParser, join: argparse.ArgumentParser) -> None:
    """Beside those that `serve` shares with `fit`."""
    step = kits.add_mutually_exclusive_group(required=True)
    step.add_argument("--sites", nargs="+", metavar="NAME", help="for a trial: make every party's kit here")
    step.add_argument("--request", metavar="NAME", help="step 1, at a site: make its key and a signing request")
    step.add_argument("--approve", nargs="+", metavar="FILE", help="step 2, at the coordinator: issue the roster")
    step.add_argument("--complete", metavar="ROSTER", help="step 3, at a site: add the roster to its kit")
    kits.add_argument("--out", required=True, metavar="DIR", help="the kit; with --sites, a folder of kits")
    kits.add_argument("--coordinator", metavar="HOST:PORT", help="where sites connect, for --sites and --approve")
    kits.add_argument("--fingerprint", help="the roster's, got by another channel than the roster, for --complete")
    kits.add_argument("--days", type=int, metavar="N", help="how long the kits last (a year)")

    for command in (serve, join):
        command.add_argument("--kit", required=True, metavar="DIR", help="this party's kit")
        command.add_argument("--exchange", metavar="DIR", help="carry the messages as signed files in this folder")
        command.add_argument(
            "--secure_aggregation",
            type=_boolean,
            default=True,
            metavar="false",
            help="do not mask the answers, if the coordinator and every site say so",
        )
    serve.add_argument("--quorum", type=int, metavar="N", help="without masking, go on with so many sites")
    serve.add_argument(
        "--wait_seconds", type=float, default=60, metavar="S", help="with a quorum, wait so long for the others (60)"
    )
    join.add_argument("--out", required=True, metavar="DIR", help="this site's folder; give it again to go on")
    join.add_argument("--config", metavar="FILE", help="join only if the coordinator's settings are these")
    join.add_argument(
        "--disclose",
        nargs="+",
        default=[],
        metavar="COLUMN",
        help="let these columns' texts, or the `classes`, be named",
    )
    join.add_argument("--preview", action="store_true", help="show what would be sent, and send nothing")
    join.add_argument("--once", action="store_true", help="answer the request that lies in --exchange, and exit")
    join.epilog = "A site may also set any --data.KEY and --privacy.KEY, --accelerator, --threads and --compile."


def _options(arguments: argparse.Namespace, names: str) -> dict:
    return {name: getattr(arguments, name) for name in names.split()}


def _boolean(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise argparse.ArgumentTypeError("give true or false")
    return text.lower() == "true"
