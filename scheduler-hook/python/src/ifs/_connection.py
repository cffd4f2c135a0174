"""One lasting `ifs queries` process: a line of JSON in, a line out.

That process holds the daemon's socket and does the ranking, so Python and the command always agree.
"""

import json
import os
import signal
import socket
import subprocess
import tempfile
import threading
from typing import Any


class IfsError(Exception):
    """The pool could not be reached, or could not answer."""


class _Child:
    def __init__(self, argv: list[str], timeout: float) -> None:
        self.parent = os.getpid()
        # A socket, since pipes have no timeouts.
        self.socket, theirs = socket.socketpair()
        self.socket.settimeout(timeout)
        self.answers = self.socket.makefile("rb")
        self.complaints = tempfile.TemporaryFile()  # noqa: SIM115 - closed by end()
        try:
            # In a session of its own, so that a Ctrl-C which the caller survives leaves it be.
            self.process = subprocess.Popen(
                argv, stdin=theirs.fileno(), stdout=theirs.fileno(), stderr=self.complaints, start_new_session=True
            )
        except OSError as error:
            self._release()
            raise IfsError(f"cannot run {argv[0]}: {error.strerror}") from error
        finally:
            theirs.close()

    def end(self) -> str:
        """Returns why it had ended, as far as that is known."""
        said = ""
        if self.parent == os.getpid():
            self.process.kill()
            self.process.wait()
            self.complaints.seek(0)
            said = self.complaints.read().decode(errors="replace").strip().rpartition("\n")[2]
            if self.process.returncode == -signal.SIGTERM:
                said = "it was sent SIGTERM, as when a job is cancelled or out of time"
        self._release()
        return said

    def _release(self) -> None:
        self.answers.close()
        self.socket.close()
        self.complaints.close()


class Connection:
    """Opens at the first question, and again after a failure or a fork. Threads take turns."""

    def __init__(self, argv: list[str], timeout: float) -> None:
        self._argv = argv
        self._timeout = timeout
        self._turn = threading.Lock()
        self._child: _Child | None = None

    def ask(self, question: dict[str, Any]) -> Any:
        line = json.dumps(question).encode() + b"\n"
        with self._turn:
            if self._child and self._child.parent != os.getpid():
                self._end()
            child = self._child = self._child or _Child(self._argv, self._timeout)
            try:
                child.socket.sendall(line, socket.MSG_NOSIGNAL)
                reply = child.answers.readline()
            except TimeoutError:
                self._end()
                raise IfsError(f"the pool gave no answer in {self._timeout:g} s") from None
            except OSError:
                reply = b""
            except BaseException:
                # The answer is still on its way, and would be taken for the next question's.
                self._end()
                raise
            if not reply.endswith(b"\n"):
                raise IfsError(self._end() or "ifs ended without an answer")
        answer = json.loads(reply)
        if "error" in answer:
            raise IfsError(answer["error"])
        return answer["done"]

    def close(self) -> None:
        with self._turn:
            self._end()

    def _end(self) -> str:
        child, self._child = self._child, None
        return child.end() if child else ""
