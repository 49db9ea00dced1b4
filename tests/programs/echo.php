<?php
// The echo program of README.md, on the sockets extension, which PHP loads with RTLD_DEEPBIND.

const CONNECTIONS = 4;
const ROUNDS = 2000;

function undelayed(Socket $socket): Socket
{
    socket_set_option($socket, SOL_TCP, TCP_NODELAY, 1);
    return $socket;
}

function sendAll(Socket $socket, string $bytes): void
{
    while ($bytes !== '') {
        $bytes = substr($bytes, socket_write($socket, $bytes) ?: exit(1));
    }
}

/** @param Socket[] $sockets */
function awaitInput(array $sockets): array
{
    $none = null;
    socket_select($sockets, $none, $none, null);
    return $sockets;
}

function serve(int $port): void
{
    $sockets = [$listener = socket_create(AF_INET, SOCK_STREAM, SOL_TCP)];
    socket_set_option($listener, SOL_SOCKET, SO_REUSEADDR, 1);
    socket_bind($listener, '127.0.0.1', $port) && socket_listen($listener, 16) || exit(1);
    while (true) {
        foreach (awaitInput($sockets) as $index => $socket) {
            if ($socket === $listener) {
                $sockets[] = undelayed(socket_accept($listener));
            } elseif (strlen($bytes = socket_read($socket, 65536)) > 0) {
                sendAll($socket, $bytes);
            } else {
                socket_close($socket);
                unset($sockets[$index]);
            }
        }
    }
}

function converse(int $port): void
{
    $pattern = str_repeat(implode(array_map('chr', range(0, 250))), 400);
    for ($sockets = []; count($sockets) < CONNECTIONS;) {
        $sockets[] = $socket = undelayed(socket_create(AF_INET, SOCK_STREAM, SOL_TCP));
        socket_connect($socket, '127.0.0.1', $port) || exit(1);
    }
    for ($round = 0; $round < ROUNDS; $round++) {
        $sent = substr($pattern, $round % 251, $round % 100 == 99 ? 100000 : 1 + $round ** 2 % 4096);
        foreach ($sockets as $socket) {
            sendAll($socket, $sent);
            awaitInput([$socket]);
            socket_recv($socket, $echoed, strlen($sent), MSG_WAITALL);
            $echoed === $sent || exit("round $round differs\n");
        }
    }
    foreach ($sockets as $socket) {
        socket_shutdown($socket, 1);
        socket_read($socket, 1) === '' || exit("bytes after the last echo\n");
    }
    echo CONNECTIONS * ROUNDS, " echoes\n";
}

$argv[1] === 'server' ? serve((int) $argv[2]) : converse((int) $argv[2]);
