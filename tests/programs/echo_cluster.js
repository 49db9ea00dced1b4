// The echo server of README.md, whose primary accepts and passes each connection to a worker.
"use strict";

const cluster = require("node:cluster");
const net = require("node:net");

if (cluster.isPrimary) {
  cluster.fork();
  cluster.fork();
} else {
  net.createServer({ noDelay: true }, (socket) => socket.pipe(socket)).listen(Number(process.argv[3]), "127.0.0.1");
}
