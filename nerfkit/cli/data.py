"""Download a public scene, and check it."""

import argparse
from pathlib import Path

from nerfkit.config.resolve import EASYSHIP_FOLDER


def add_arguments(parser: argparse.ArgumentParser) -> None:
    get = parser.add_subparsers(dest="action", required=True).add_parser(
        "get", help=__doc__, allow_abbrev=False
    )
    get.add_argument("scene", choices=("easyship",), type=str.lower)
    get.add_argument("--out", type=Path, default=EASYSHIP_FOLDER, metavar="DIR", help="default: %(default)s")
    get.add_argument(
        "--url", help="the address or path of a zip file that holds the scene, instead of the usual ones"
    )


def run(arguments: argparse.Namespace) -> None:
    from nerfkit.data import download

    download.get(download.EASYSHIP, arguments.out, arguments.url)
