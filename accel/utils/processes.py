"""Jobs in processes of their own, so that compiles overlap and a crash costs only its own job."""

import logging
import os
import queue
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, TypeVar

from accel.errors import AccelError, one_line

Job = TypeVar("Job")
# Not multiprocessing's own processes: they would run the user's main script again.
SERVE = "import sys; from accel.utils.processes import _serve; _serve(int(sys.argv[1]))"
logger = logging.getLogger("accel")


class JobError(AccelError):
    """A job raised, or its process died."""


def run_jobs(
    function: Callable[[Job], Any], jobs: Sequence[Job], processes: int
) -> Iterator[tuple[Job, Any]]:
    """Each job and its result or its `JobError`, as they end. All must be able to be pickled.

    A process is replaced after an error, which may have left its device unusable.
    """
    waiting, ended = list(reversed(jobs)), queue.SimpleQueue[tuple[Job, Any]]()
    workers = [_Worker() for _ in range(min(processes, len(jobs)))]

    def feed(worker: _Worker) -> None:
        with suppress(IndexError):
            while True:
                job = waiting.pop()
                ended.put((job, worker.call(function, job)))

    threads = [threading.Thread(target=feed, args=(worker,), daemon=True) for worker in workers]
    try:
        for thread in threads:
            thread.start()
        for _ in jobs:
            yield ended.get()
    finally:
        waiting.clear()
        for worker in workers:
            worker.stop()


class _Worker:
    _process: subprocess.Popen[bytes] | None = None

    def call(self, function: Callable[[Any], Any], job: object) -> Any:
        try:
            if self._process is None:
                self._start()
            self._pipe.send((function, job))
            while isinstance(answer := self._pipe.recv(), logging.LogRecord):
                logger.handle(answer)
        except (EOFError, ConnectionError):
            answer = JobError(f"its process died with code {self.stop(patience=5)}")
        except Exception as error:  # the caller waits for an answer, whatever went wrong
            answer = JobError(one_line(error))
        if isinstance(answer, JobError):
            self.stop()
        return answer

    def stop(self, patience: float = 0) -> int | None:
        process, self._process = self._process, None
        if process is None:
            return None
        with suppress(subprocess.TimeoutExpired):
            process.wait(patience)
        process.kill()
        return process.wait()

    def _start(self) -> None:
        self._pipe, theirs = Pipe()
        path = os.pathsep.join(map(os.path.abspath, sys.path))
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", SERVE, str(theirs.fileno())],
                env=os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"},
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,  # a library's log must not land in a report
            )


class _Sender(logging.Handler):
    """Results and log records share the pipe, and a record may come from any thread."""

    def __init__(self, pipe: Connection) -> None:
        super().__init__()
        self._pipe, self._turn = pipe, threading.Lock()

    def emit(self, record: logging.LogRecord) -> None:
        fields = {"name": record.name, "levelno": record.levelno, "msg": record.getMessage()}
        self.send(logging.makeLogRecord(fields))

    def send(self, message: object) -> None:
        with self._turn:
            self._pipe.send(message)


def _serve(descriptor: int) -> None:
    pipe = Connection(descriptor)
    logger.addHandler(sender := _Sender(pipe))
    logger.propagate = False
    with suppress(EOFError, ConnectionError, KeyboardInterrupt):  # the caller is gone
        while True:
            function, job = pipe.recv()
            try:
                answer = function(job)
            except Exception as error:
                answer = JobError(one_line(error))
            sender.send(answer)
