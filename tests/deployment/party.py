"""`party.py KIT FOLDER ASKS BYTES [FLAG…]` is a coordinator or a site, which prints each number that it handles.

A site answers with its name and the request reversed. With `step`, a coordinator waits for a line before each ask.
"""

import logging
import random
import sys
from pathlib import Path

from fedlightning.deployment import envelopes
from fedlightning.deployment.identity import Kit
from fedlightning.deployment.links import coordinator_link, site_link
from fedlightning.errors import UserError


def coordinate(kit, folder, asks, size, flags):
    journal = folder.with_suffix(".journal")
    with coordinator_link(kit, "run", folder, None) as link:
        for number in range(len(journal.read_text()) if journal.exists() else 0, asks):
            if "step" in flags:
                input()
            payload = random.Random(number).randbytes(size)
            answers = link.ask(number, dict.fromkeys(kit.sites, payload))
            assert answers == {site: site.encode() + payload[::-1] for site in kit.sites}
            with journal.open("a") as file:
                file.write(".")
            print(number, flush=True)


def take_part(kit, folder, asks):
    with site_link(kit, folder, None) as link:
        while True:
            request = link.next_request()
            link.answer(request, kit.name.encode() + request.payload[::-1])
            print(request.number, flush=True)
            if request.number == asks - 1:
                return


def main(kit_path, folder, asks, size, *flags):
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    if "next-version" in flags:
        envelopes.PROTOCOL += 1
    try:
        kit = Kit.open(kit_path)
        if kit.is_coordinator:
            coordinate(kit, Path(folder), int(asks), int(size), flags)
        else:
            take_part(kit, Path(folder), int(asks))
    except UserError as error:
        logging.error("error: %s", error)
        sys.exit(2)
    assert "torch" not in sys.modules


if __name__ == "__main__":
    main(*sys.argv[1:])
