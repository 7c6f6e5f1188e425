"""The queue that finishes and writes captures."""

import os
import subprocess
import sys
import threading
import weakref
from pathlib import Path

import loragraft
from loragraft.calibration.background import BackgroundJobs


def test_jobs_run_in_order_beside_the_caller_and_a_failure_is_only_logged(caplog):
    jobs, gate, done = BackgroundJobs(), threading.Event(), []
    jobs.submit(lambda: done.append(gate.wait(30)), wait=False)
    jobs.submit(lambda: 1 / 0, wait=False)
    jobs.submit(lambda: done.append("last"), wait=False)
    assert jobs.busy and not done
    gate.set()
    jobs.wait()
    assert done == [True, "last"] and not jobs.busy and "could not be saved" in caplog.text


def test_a_finished_job_leaves_neither_its_memory_nor_a_thread():
    jobs, threads = BackgroundJobs(), []

    def job():
        threads.append(threading.current_thread())

    reference = weakref.ref(job)
    jobs.submit(job, wait=True)
    del job
    assert reference() is None
    threads[0].join(30)
    assert not threads[0].is_alive()


def test_a_job_may_close_its_own_queue():
    """As when the garbage collector unloads the model on that thread."""
    jobs, queued, closed = BackgroundJobs(), threading.Event(), threading.Event()
    jobs.submit(lambda: (queued.wait(30), jobs.close(), closed.set()), wait=False)
    queued.set()
    assert closed.wait(30)


def test_jobs_still_run_while_python_exits():
    program = (
        "import atexit, time; from loragraft.calibration.background import BackgroundJobs; jobs = BackgroundJobs();"
        "atexit.register(jobs.submit, lambda: print('late'), False);"
        "jobs.submit(lambda: (time.sleep(0.1), print('queued')), False)"
    )
    environment = os.environ | {"PYTHONPATH": str(Path(loragraft.__file__).parents[1])}
    printed = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert printed.split() == ["queued", "late"]
