import logging
import os
from functools import partial
from operator import call

from accel.utils.processes import JobError, run_jobs


def test_a_crash_or_an_error_costs_only_its_own_job(caplog):
    warn = partial(logging.getLogger("accel").warning, "from %s", "afar")
    jobs = [os.getpid, partial(os._exit, 7), partial(int, "x"), warn, os.getpid, os.getpid]
    first, crash, error, _, later, last = (result for _, result in run_jobs(call, jobs, 1))
    assert isinstance(crash, JobError) and "code 7" in str(crash)
    assert isinstance(error, JobError) and "ValueError" in str(error)
    assert os.getpid() != first != later == last
    assert caplog.messages == ["from afar"]
