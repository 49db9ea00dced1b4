"""Runs CPython's own tests, and writes a line for each: its outcome and its name.

usage: runner.py OUTCOMES_FILE TEST...
"""

import importlib
import os
import signal
import socket
import subprocess
import sys
import unittest
from pathlib import Path

import early_borrow

# A network namespace does not confine all of these families, and no ring carries any of them.
# test_socket probes for each as it is imported, unless the socket module lacks its names.
FOREIGN_FAMILIES = (
    "VSOCK",
    "VM_SOCKETS",
    "VMADDR",
    "F_ALG",
    "F_BLUETOOTH",
    "F_CAN",
    "F_QIPCRTR",
    "F_RDS",
    "F_TIPC",
)
AF_VSOCK = 40


def refuse_vsock(event: str, arguments: tuple[object, ...]) -> None:
    """Stops a later version of the tests that reaches for VSOCK without asking for its names."""
    opens_device = event == "open" and arguments[0] == "/dev/vsock"
    makes_socket = event == "socket.__new__" and arguments[1] == AF_VSOCK
    if opens_device or makes_socket:
        sys.exit("a test reached for VSOCK")


def confine() -> None:
    for name in dir(socket):
        if any(family in name for family in FOREIGN_FAMILIES):
            delattr(socket, name)
    sys.addaudithook(refuse_vsock)
    # Left unset, it allows every resource, and "network" means hosts on the internet.
    vars(importlib.import_module("test.support"))["use_resources"] = []


class Recorder(unittest.TextTestResult):
    def startTestRun(self) -> None:
        self.passed: list[str] = []

    def addSuccess(self, test: unittest.TestCase) -> None:
        super().addSuccess(test)
        self.passed.append(test.id())


def main() -> None:
    outcomes, *names = sys.argv[1:]
    confine()
    early_borrow.install()
    # Some tests wait to be interrupted, and a background job starts with signals ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    tests = unittest.defaultTestLoader.loadTestsFromNames([f"test.{name}" for name in names])
    result = unittest.TextTestRunner(verbosity=2, resultclass=Recorder).run(tests)
    assert isinstance(result, Recorder)
    lines = [f"passed {name}\n" for name in result.passed]
    lines += [f"skipped {test.id()}\n" for test, _ in result.skipped]
    lines += [f"failed {test.id()}\n" for test, _ in result.failures + result.errors]
    # A test can fail in several ways at once.
    Path(outcomes).write_text("".join(sorted(set(lines))))
    # The counters go with the process, so they are read before it ends.
    with Path(f"{outcomes}.json").open("w") as stats:
        command = [os.environ["CPYTHON_ACCEL"], "stats", "--json"]
        subprocess.run(command, stdout=stats, check=True)


if __name__ == "__main__":
    main()
