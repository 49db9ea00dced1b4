"""The echoes of README.md over gRPC, on four channels: half as unary calls, and half in streams."""

import queue
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc

CONNECTIONS = 4
ROUNDS = 2000
PATTERN = bytes(index % 251 for index in range(100_251))


def message(round):
    length = 100_000 if round % 100 == 99 else 1 + round * round % 4096
    return PATTERN[round % 251 :][:length]


def serve(address):
    methods = {
        "One": grpc.unary_unary_rpc_method_handler(lambda request, _: request),
        "Many": grpc.stream_stream_rpc_method_handler(lambda requests, _: requests),
    }
    server = grpc.server(
        ThreadPoolExecutor(CONNECTIONS), [grpc.method_handlers_generic_handler("Echo", methods)]
    )
    server.add_insecure_port(address)
    server.start()
    server.wait_for_termination()


def connect(address):
    """One at a time: gRPC 1.51 can lose the errno of a connect to a lock that is contended."""
    channel = grpc.insecure_channel(address, [("grpc.use_local_subchannel_pool", 1)])
    assert channel.unary_unary("/Echo/One")(b"hello") == b"hello"
    return channel


def converse(channel):
    with channel:
        one, requests = channel.unary_unary("/Echo/One"), queue.SimpleQueue()
        for round in range(ROUNDS // 2):
            assert one(message(round)) == message(round), f"round {round} differs"
        answers = channel.stream_stream("/Echo/Many")(iter(requests.get, None))
        for round in range(ROUNDS // 2, ROUNDS):
            requests.put(message(round))
            assert next(answers) == message(round), f"round {round} differs"
        requests.put(None)
        assert not list(answers)
    return ROUNDS


role, address = sys.argv[1], f"127.0.0.1:{sys.argv[2]}"
if role == "server":
    serve(address)
else:
    channels = [connect(address) for _ in range(CONNECTIONS)]
    print(sum(ThreadPoolExecutor(CONNECTIONS).map(converse, channels)), "echoes")
