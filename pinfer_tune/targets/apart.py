"""Runs a search in a process of its own, for a caller that goes on to run the model.

The search's libraries take tens of MiB, which Python would never give back.
"""

import signal
import sys
from functools import partial

from pinfer_tune.deploy.options import Setup
from pinfer_tune.results.tuned import Tuned
from pinfer_tune.search.request import Request
from pinfer_tune.store.repair import call_worker
from pinfer_tune.system.progress import Reporter

_KEEPING_THE_BEST_S = 60  # after Ctrl-C, the search still writes its best config and its report


def _search(request: Request, setup: Setup, reporter: Reporter, started: float) -> Tuned | OSError:
    from pinfer_tune.targets.engine.run import run

    # This is how a worker hears that its caller was interrupted.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return run(request, setup, reporter, started)
    except OSError as error:  # the worker would turn it into a RunError
        return error
    except KeyboardInterrupt:
        sys.exit(130)


def run_apart(request: Request, setup: Setup, reporter: Reporter, started: float) -> Tuned:
    """`started` is when the user asked, by time.monotonic."""
    job = partial(_search, request, setup, reporter, started)
    outcome = call_worker(job, clean_up_s=_KEEPING_THE_BEST_S)
    if isinstance(outcome, OSError):
        raise outcome
    return outcome
