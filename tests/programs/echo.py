"""The echo program of README.md, on asyncio's streams."""

import asyncio
import sys

CONNECTIONS = 4
ROUNDS = 2000
PATTERN = bytes(range(251)) * 400


def message(number: int) -> bytes:
    length = 100_000 if number % 100 == 99 else 1 + number * number % 4096
    start = number % 251
    return PATTERN[start : start + length]


async def echo(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    while data := await reader.read(65536):
        writer.write(data)
        await writer.drain()
    writer.close()


async def converse(port: int) -> int:
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    for number in range(ROUNDS):
        sent = message(number)
        writer.write(sent)
        if await reader.readexactly(len(sent)) != sent:
            sys.exit(f"round {number} differs")
    writer.write_eof()
    if await reader.read():
        sys.exit("bytes after the last echo")
    writer.close()
    return ROUNDS


async def main(role: str, port: int) -> None:
    if role == "server":
        server = await asyncio.start_server(echo, "127.0.0.1", port)
        await server.serve_forever()
    else:
        echoes = await asyncio.gather(*(converse(port) for _ in range(CONNECTIONS)))
        print(sum(echoes), "echoes")


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], int(sys.argv[2])))
