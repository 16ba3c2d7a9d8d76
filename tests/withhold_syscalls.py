"""`python withhold_syscalls.py NAME,NAME... COMMAND...` executes COMMAND under a seccomp filter.

Each named system call then fails with EPERM, in COMMAND and in all its descendants. Withholding
`seccomp` also withholds `prctl(PR_SET_SECCOMP)`, which installs a filter too.
"""

import errno
import os
import signal
import struct
import sys

from ninelives.crash.syscalls.enter import install_filter
from ninelives.crash.syscalls.numbers import SYSCALL_NUMBERS

PR_SET_SECCOMP = 22
# Classic BPF opcodes, and offsets in struct seccomp_data.
LOAD = 0x20
JUMP_IF_EQUAL = 0x15
RETURN = 0x06
NUMBER_OFFSET = 0
FIRST_ARGUMENT_OFFSET = 16
SECCOMP_RET_ERRNO = 0x00050000
SECCOMP_RET_ALLOW = 0x7FFF0000


def compile_filter(names):
    refusal = (RETURN, 0, 0, SECCOMP_RET_ERRNO | errno.EPERM)
    instructions = [(LOAD, 0, 0, NUMBER_OFFSET)]
    for name in names:
        instructions += [(JUMP_IF_EQUAL, 0, 1, SYSCALL_NUMBERS[name]), refusal]
    if "seccomp" in names:
        instructions += [
            (JUMP_IF_EQUAL, 0, 3, SYSCALL_NUMBERS["prctl"]),
            (LOAD, 0, 0, FIRST_ARGUMENT_OFFSET),
            (JUMP_IF_EQUAL, 0, 1, PR_SET_SECCOMP),
            refusal,
        ]
    instructions.append((RETURN, 0, 0, SECCOMP_RET_ALLOW))
    return b"".join(struct.pack("HBBI", *instruction) for instruction in instructions)


if __name__ == "__main__":
    install_filter(compile_filter(sys.argv[1].split(",")))
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and exec would keep that.
    os.execvp(sys.argv[2], sys.argv[2:])
