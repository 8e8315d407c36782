"""The thread on which an accelerator is driven, while the engine's own computes on the CPU."""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from queue import SimpleQueue
from typing import Any, TypeVar, cast

from pinfer_tune.system.errors import OutOfMemoryError, RunError

T = TypeVar("T")

Job = tuple[Callable[[], Any], "SimpleQueue[Any]"]  # what to call, and where its result goes


@contextmanager
def blaming(backend: str, *ours: type[Exception]) -> Iterator[None]:
    """Names the backend in whatever is raised, apart from these."""
    try:
        yield
    except ours:
        raise
    except MemoryError as error:
        message = f"the backend {backend} ran out of device memory; lower --vram"
        raise OutOfMemoryError(message) from error
    except Exception as error:
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        raise RunError(f"the backend {backend} failed ({cause})") from error


def _serve(jobs: "SimpleQueue[Job | None]") -> None:
    while job := jobs.get():
        try:
            job[1].put(job[0]())
        except BaseException as error:
            job[1].put(error)
        del job  # or it would keep the engine alive


class Lane:
    """Every call to the backend comes from the one thread, as some drivers need."""

    def __init__(self, backend: str) -> None:
        self._backend, self._jobs = backend, SimpleQueue[Job | None]()
        threading.Thread(target=_serve, args=[self._jobs], name=backend, daemon=True).start()
        weakref.finalize(self, self._jobs.put, None)

    def start(self, job: Callable[[], T]) -> Callable[[], T]:
        """Gives the function that waits for its result."""
        results = SimpleQueue[Any]()
        self._jobs.put((job, results))

        def finish() -> T:
            if isinstance(result := results.get(), BaseException):
                with blaming(self._backend):
                    raise result
            return cast(T, result)

        return finish

    def call(self, job: Callable[[], T]) -> T:
        return self.start(job)()
