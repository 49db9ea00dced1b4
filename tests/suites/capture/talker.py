"""The two ends of the captured flows.

`serve` answers each message on port 7000 with its reverse. `obey` carries out the lines that are
added to the file `orders`. Each is a method of Client. Its flows have the descriptors from 100 on,
and it writes what they carry to `sent.FD` and `received.FD`, in a line of hex for each message.
"""

import os
import random
import socket
import struct
import sys
import threading
import time

PORT = 7000
FIRST_FD = 100
LIFETIME_SECONDS = 120


def start(work, *arguments):
    thread = threading.Thread(target=work, args=arguments, daemon=True)
    thread.start()
    return thread


def receive_all(flow, length):
    return flow.recv(length, socket.MSG_WAITALL)


def answer_stream(flow):
    flow.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    try:
        while head := receive_all(flow, 4):
            flow.sendall((head + receive_all(flow, int.from_bytes(head, "big")))[::-1])
    except ConnectionResetError:
        pass
    flow.close()


def answer_datagrams(flow):
    while True:
        message, source = flow.recvfrom(1 << 16)
        flow.sendto(message[::-1], source)


def accept_streams(listener):
    while True:
        start(answer_stream, listener.accept()[0])


def serve(*addresses):
    for address in addresses:
        datagrams = socket.socket(family_of(address), socket.SOCK_DGRAM)
        datagrams.bind((address, PORT))
        start(answer_datagrams, datagrams)
        start(accept_streams, socket.create_server((address, PORT), family=family_of(address)))
    print("ready", flush=True)
    time.sleep(LIFETIME_SECONDS)


def family_of(address):
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def kernel_packets():
    """The TCP segments and UDP datagrams that this namespace's kernel has sent and received."""
    with open("/proc/net/snmp") as ipv4, open("/proc/net/snmp6") as ipv6:
        rows = [line.split() for line in ipv4]
        counters = [pair for names, row in zip(rows[::2], rows[1::2]) for pair in zip(names, row)]
        counters += [line.removeprefix("Udp6").split() for line in ipv6]
    wanted = ("InSegs", "OutSegs", "InDatagrams", "OutDatagrams")
    return sum(int(value) for name, value in counters if name in wanted)


def trade_in_pieces(flow, message):
    flow.sendmsg([message[:1], b"", message[1:]])
    pieces = [bytearray(3), bytearray(len(message) - 3)]
    flow.recvmsg_into(pieces, 0, socket.MSG_WAITALL)
    return b"".join(pieces)


def trade_with_peek(flow, message):
    flow.sendall(message)
    flow.recv(2, socket.MSG_PEEK)
    return receive_all(flow, len(message))


def trade_from_file(flow, message):
    with open(os.memfd_create("message"), "wb", buffering=0) as file:
        file.write(message)
        os.sendfile(flow.fileno(), file.fileno(), 0, len(message))
    return receive_all(flow, len(message))


def trade(flow, length):
    message = random.randbytes(length)
    if flow.type == socket.SOCK_DGRAM:
        flow.send(message)
        flow.recv(1, socket.MSG_PEEK)
        answer = flow.recv(1 << 16)
    else:
        message = length.to_bytes(4, "big") + message
        answer = random.choice([trade_in_pieces, trade_with_peek, trade_from_file])(flow, message)
    assert answer == message[::-1]
    return message, answer


class Client:
    def __init__(self):
        self.flows = []

    def open(self, protocol, address, port="0"):
        kind = {"tcp": socket.SOCK_STREAM, "udp": socket.SOCK_DGRAM}[protocol]
        with socket.socket(family_of(address), kind) as low:
            fd = os.dup2(low.fileno(), FIRST_FD + len(self.flows), inheritable=False)
        flow = socket.socket(fileno=fd)
        if protocol == "tcp":
            flow.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        flow.bind(("", int(port)))
        flow.connect((address, PORT))
        self.flows.append(flow)

    def reset(self):
        """Closes the last flow, and leaves its addresses free at once."""
        flow = self.flows.pop()
        flow.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        flow.close()

    def borrow(self):
        deadline = time.monotonic() + LIFETIME_SECONDS / 2
        while self.converse([8] * 20) > 0:
            assert time.monotonic() < deadline, "the flows are not borrowed"

    def talk(self, rounds, *lengths):
        # Either kernel socket may still owe an ACK, which counts as it leaves and as it arrives.
        packets = self.converse([*map(int, lengths)] * int(rounds))
        assert packets <= 4 * len(self.flows), f"the kernel carried {packets} packets"

    def converse(self, lengths):
        """Trades messages on every flow, each in a thread. Returns the kernel's packets."""

        def on_one(flow):
            trades = [trade(flow, length) for length in lengths]
            for name, messages in zip(("sent", "received"), zip(*trades)):
                with open(f"{name}.{flow.fileno()}", "a") as log:
                    log.writelines(message.hex() + "\n" for message in messages)

        before = kernel_packets()
        for thread in [start(on_one, flow) for flow in self.flows]:
            thread.join()
        return kernel_packets() - before

    def fork(self, address):
        """A child talks on a flow of its own, and ends."""
        if os.fork() == 0:
            self.open("tcp", address)
            child = Client()
            child.flows = self.flows[-1:]
            child.borrow()
            os._exit(0)
        assert os.wait()[1] == 0

    def exit(self):
        sys.exit()


def fail(failure):
    sys.excepthook(failure.exc_type, failure.exc_value, failure.exc_traceback)
    os._exit(1)


def obey():
    client, deadline = Client(), time.monotonic() + LIFETIME_SECONDS
    with open("orders") as orders:
        while time.monotonic() < deadline:
            if words := orders.readline().split():
                getattr(client, words[0])(*words[1:])
                print("done", flush=True)
            else:
                time.sleep(0.005)


threading.excepthook = fail
{"serve": serve, "obey": obey}[sys.argv[1]](*sys.argv[2:])
