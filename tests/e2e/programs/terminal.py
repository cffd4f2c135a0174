"""Types at commands that run behind the prefix given as arguments, and checks what a terminal shows."""

import fcntl
import os
import pty
import select
import signal
import struct
import sys
import termios
import time


class Session:
    def __init__(self, script):
        self.pid, self.fd = pty.fork()
        if self.pid == 0:
            os.execvp(sys.argv[1], [*sys.argv[1:], "bash", "-c", script])
        self.shown = b""

    def expect(self, text):
        deadline = time.monotonic() + 60
        while text not in self.shown:
            assert select.select([self.fd], [], [], max(0, deadline - time.monotonic()))[0], (text, self.shown)
            self.shown += os.read(self.fd, 4096)
        before, _, self.shown = self.shown.partition(text)
        return before

    def type(self, keys):
        os.write(self.fd, keys)

    def status(self):
        assert select.select([os.pidfd_open(self.pid)], [], [], 60)[0], self.shown
        return os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])


session = Session("test -t 0 -a -t 1 -a -t 2 && echo ready >/dev/tty; wc -l; read -r more; echo got $more")
session.expect(b"ready\r\n")
session.type(b"one\ntwx\x7fo\n\x04")
assert session.expect(b"2\r\n").count(b"one") == 1
session.type(b"more\n")
session.expect(b"got more\r\n")
assert session.status() == 0

session = Session("read -rs -p word: word; read -r -n1 -p key: key; echo; echo ${#word} $key; stty -echo")
session.expect(b"word:")
session.type(b"secret\n")
assert b"secret" not in session.expect(b"key:")
session.type(b"k")
session.expect(b"6 k\r\n")
assert session.status() == 0
assert termios.tcgetattr(session.fd)[3] & termios.ECHO

# This is no shell loop, because bash overlooks a Ctrl-C that comes just as its child exits.
SHOW_SIZE = """
import os, signal
signal.signal(signal.SIGINT, signal.SIG_DFL)
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGWINCH])
print("ready")
while signal.sigwait([signal.SIGWINCH]):
    print(*reversed(os.get_terminal_size()))
"""
session = Session(f"exec python3 -c '{SHOW_SIZE}'")
session.expect(b"ready")
fcntl.ioctl(session.fd, termios.TIOCSWINSZ, struct.pack("4H", 33, 111, 0, 0))
session.expect(b"33 111")
session.type(b"\x03")
assert session.status() == -signal.SIGINT
