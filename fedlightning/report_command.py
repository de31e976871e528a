"""The command line of `report`. It lies outside reports/, whose import would slow down every command."""

import argparse


def run_report(arguments: argparse.Namespace, flags: list[str]) -> str:
    from fedlightning.reports import report

    return str(report(arguments.folders, arguments.target, out=arguments.out))


def add_arguments(report: argparse.ArgumentParser) -> None:
    report.add_argument("folders", nargs="+", metavar="DIR", help="a run folder, a study folder, or runs to compare")
    report.add_argument("--out", metavar="DIR", help="write here, in place of the folder itself; several runs need it")
    report.add_argument("--target", type=float, metavar="ACCURACY", help="count the rounds to this validation accuracy")
