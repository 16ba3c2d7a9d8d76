"""The system call numbers of this machine's architecture."""

import os

import system_calls

MACHINE = os.uname().machine
# The value that a seccomp filter sees for a native call. None if the tracer does not support it.
AUDIT_ARCH = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}.get(MACHINE)
# arm64 lacks the calls that newer ones have replaced, such as `poll` and `stat`.
SYSCALL_NUMBERS: dict[str, int] = (
    system_calls.syscalls().load_arch_table({"aarch64": "arm64"}.get(MACHINE, MACHINE))
    if AUDIT_ARCH
    else {}
)
