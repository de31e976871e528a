"""The command line of `report`. It lies outside reports/, whose import would slow down every command."""

import argparse


def run_report(arguments: argparse.Namespace, flags: list[str]) -> str:
    from fedlightning.reports import report

    return str(report(arguments.folder, arguments.target))


def add_arguments(report: argparse.ArgumentParser) -> None:
    report.add_argument("folder", metavar="DIR", help="a run folder or a study folder")
    report.add_argument("--target", type=float, metavar="ACCURACY", help="count the rounds to this validation accuracy")
