"""`relay.py HERE THERE PORT SECONDS` passes TCP connections on, with that delay in each direction."""

import asyncio
import sys
from contextlib import suppress


async def forward(reader, writer, seconds):
    loop = asyncio.get_running_loop()
    with suppress(OSError):
        while chunk := await reader.read(2**20):
            loop.call_later(seconds, writer.write, chunk)
    await asyncio.sleep(seconds)
    writer.close()


async def main(here, there, port, seconds):
    async def relay(reader, writer):
        with suppress(OSError):
            far_reader, far_writer = await asyncio.open_connection(there, port)
            await asyncio.gather(forward(reader, far_writer, seconds), forward(far_reader, writer, seconds))
        writer.close()

    await (await asyncio.start_server(relay, here, port)).serve_forever()


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], sys.argv[2], int(sys.argv[3]), float(sys.argv[4])))
