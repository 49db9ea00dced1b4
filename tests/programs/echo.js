// The echo program of README.md, on Node's streams.
"use strict";

const assert = require("node:assert");
const net = require("node:net");

const CONNECTIONS = 4;
const ROUNDS = 2000;
const PATTERN = Buffer.from(Array.from({ length: 100251 }, (_, index) => index % 251));

function message(round) {
  const length = round % 100 === 99 ? 100000 : 1 + ((round * round) % 4096);
  return PATTERN.subarray(round % 251, (round % 251) + length);
}

async function converse(port) {
  const socket = net.connect({ host: "127.0.0.1", port, noDelay: true });
  let round = 0;
  let awaited = message(round);
  socket.write(awaited);
  for await (const piece of socket) {
    assert(piece.equals(awaited.subarray(0, piece.length)), `round ${round} differs`);
    awaited = awaited.subarray(piece.length);
    if (awaited.length > 0) continue;
    if (++round === ROUNDS) socket.end();
    else socket.write((awaited = message(round)));
  }
  return round;
}

const [role, port] = [process.argv[2], Number(process.argv[3])];
if (role === "server") {
  net.createServer({ noDelay: true }, (socket) => socket.pipe(socket)).listen(port, "127.0.0.1");
} else {
  Promise.all(Array.from({ length: CONNECTIONS }, () => converse(port))).then((echoes) =>
    console.log(`${echoes.reduce((sum, count) => sum + count)} echoes`),
  );
}
