"""Starts a Doom engine that only this machine can reach: `python loopback.py PORT PROGRAM ARGUMENTS...`.

The engine binds its one UDP socket to every interface, and has no option for that. Many clusters and
containers forbid network namespaces, but any process may restrict itself with a seccomp filter. A filter can
answer a system call only with an error or with 0. So this script binds a socket to the loopback interface as
descriptor 0, and the filter answers the engine's `socket` with that descriptor, and its `bind` with success.

It runs before each match, so it imports only the standard library.
"""

import ctypes
import errno
import os
import socket
import struct
import sys
from typing import NamedTuple


class _Architecture(NamedTuple):
    """The kernel's numbers for a kind of CPU and for its system calls."""

    code: int
    socket: int
    bind: int
    read: int


_ARCHITECTURES = {
    "x86_64": _Architecture(0xC000003E, socket=41, bind=49, read=0),
    "aarch64": _Architecture(0xC00000B7, socket=198, bind=200, read=63),
}
# From linux/filter.h, linux/seccomp.h and linux/prctl.h.
_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_CALL_OFFSET, _ARCHITECTURE_OFFSET, _FIRST_ARGUMENT_OFFSET = 0, 4, 16
_KILL, _ANSWER, _ALLOW = 0, 0x00050000, 0x7FFF0000
_SET_SECCOMP, _SET_NO_NEW_PRIVILEGES, _FILTER_MODE = 22, 38, 2


def _instruction(operation: int, value: int, *, skip_if_equal: int = 0, else_skip: int = 0) -> bytes:
    return struct.pack("HBBI", operation, skip_if_equal, else_skip, value)


def _rule(call: int, first_argument: int, error: int) -> list[bytes]:
    """Returns instructions that answer such a call with the error, or with 0, without making it."""
    return [
        _instruction(_LOAD, _CALL_OFFSET),
        _instruction(_JUMP_IF_EQUAL, call, else_skip=3),
        _instruction(_LOAD, _FIRST_ARGUMENT_OFFSET),
        _instruction(_JUMP_IF_EQUAL, first_argument, else_skip=1),
        _instruction(_RETURN, _ANSWER | error),
    ]


def _filter(architecture: _Architecture) -> list[bytes]:
    return [
        _instruction(_LOAD, _ARCHITECTURE_OFFSET),
        _instruction(_JUMP_IF_EQUAL, architecture.code, skip_if_equal=1),
        _instruction(_RETURN, _KILL),
        *_rule(architecture.socket, socket.AF_INET, 0),
        *_rule(architecture.socket, socket.AF_INET6, errno.EAFNOSUPPORT),
        *_rule(architecture.bind, 0, 0),
        # While it waits for players, the engine reads keys from descriptor 0, which would eat their packets.
        *_rule(architecture.read, 0, errno.EAGAIN),
        _instruction(_RETURN, _ALLOW),
    ]


def _confine(port: int) -> None:
    """Leaves this process, and the program that it becomes, one network socket. May raise OSError."""
    system = os.uname()
    if system.sysname != "Linux" or system.machine not in _ARCHITECTURES:
        raise OSError(f"hpcrl has no seccomp filter for {system.sysname} on {system.machine}")
    listener = socket.socket(type=socket.SOCK_DGRAM)
    listener.bind(("127.0.0.1", port))
    if (descriptor := listener.detach()) != 0:
        os.dup2(descriptor, 0)
    os.set_inheritable(0, True)
    instructions = _filter(_ARCHITECTURES[system.machine])
    code = ctypes.create_string_buffer(b"".join(instructions))
    program = ctypes.create_string_buffer(struct.pack("HP", len(instructions), ctypes.addressof(code)))
    _prctl(_SET_NO_NEW_PRIVILEGES, 1, 0)
    _prctl(_SET_SECCOMP, _FILTER_MODE, ctypes.addressof(program))


def _prctl(option: int, first: int, second: int) -> None:
    arguments = [ctypes.c_ulong(value) for value in (first, second, 0, 0)]
    if ctypes.CDLL(None, use_errno=True).prctl(option, *arguments):
        raise OSError(f"the kernel refused a seccomp filter: {os.strerror(ctypes.get_errno())}")


if __name__ == "__main__":
    try:
        _confine(int(sys.argv[1]))
    except OSError as error:
        sys.exit(str(error))
    os.execv(sys.argv[2], sys.argv[2:])
