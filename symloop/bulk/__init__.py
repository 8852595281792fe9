"""Many runs of one agent as one job: under one cap, resumable, and at the cheapest tier that there is time for.

`job.py` starts a run for each prompt. Each run's model calls come to its `RunDispatcher` (`dispatch.py`), which asks
`cap.py` whether the run may begin and `choice.py` at which tier the call is cheapest. Calls that are to wait in a
provider's queue are gathered by `queues.py`, and `batch.py` sees each batch through.
"""

from symloop.bulk.estimates import estimate
from symloop.bulk.job import Job
from symloop.bulk.options import JobOptions, Prompts

__all__ = ["Job", "JobOptions", "Prompts", "estimate"]
