"""The process that answers questions. In a thread, their work would slow every step."""

import gc
import os
import pickle
import pkgutil
import subprocess
import sys
import threading
import traceback
from contextlib import suppress
from typing import Any

from fabwatch.util.errors import FabwatchError
from fabwatch.util.units import MINUTE

_IDLE_TIMEOUT = 30 * MINUTE  # Starting takes a second or two, and staying takes 200 MB.


class Worker:
    """Starts the process when it is first needed. Only one thread may call at a time."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._timer: threading.Timer | None = None

    def call(self, function: str, *arguments: object) -> Any:
        """Return the result of a function of this package, such as "fleet:fleet". This blocks.

        The function is named in text, since importing it would load pandas into the daemon.
        """
        if self._timer:
            self._timer.cancel()
            self._timer.join()
        if not self._process or self._process.poll() is not None:
            self.close()
            # -P: a folder named fabwatch in the working directory must not be imported.
            argv, pipe = [sys.executable, "-P", "-m", __name__], subprocess.PIPE
            self._process = subprocess.Popen(argv, stdin=pipe, stdout=pipe, process_group=0)
        requests, answers = self._process.stdin, self._process.stdout
        assert requests
        assert answers
        try:
            pickle.dump((function, arguments), requests)
            requests.flush()
            answer = pickle.load(answers)
        except (OSError, ValueError, EOFError, pickle.UnpicklingError):
            self.close()
            raise FabwatchError("the process that answers this ended; is memory short?") from None
        self._timer = threading.Timer(_IDLE_TIMEOUT, self.close)
        self._timer.daemon = True
        self._timer.start()
        if isinstance(answer, Exception):
            raise answer
        return answer

    def close(self) -> None:
        """End the process. Any thread may call this, and a call that is waiting then fails."""
        process, self._process = self._process, None
        if process:
            with suppress(BrokenPipeError), process:
                process.kill()


def _serve() -> None:
    os.nice(10)
    gc.set_threshold(200_000)  # A query returns many rows, and none of them is garbage.
    requests, answers, sys.stdout = sys.stdin.buffer, sys.stdout.buffer, sys.stderr
    with suppress(EOFError, BrokenPipeError):  # The daemon has gone.
        while True:
            function, arguments = pickle.load(requests)
            try:
                answer = pkgutil.resolve_name(f"{__package__}.{function}")(*arguments)
            except FabwatchError as error:
                answer = error
            except Exception:
                answer = RuntimeError(traceback.format_exc())
            pickle.dump(answer, answers)
            answers.flush()


if __name__ == "__main__":
    _serve()
