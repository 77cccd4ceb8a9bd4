"""SIGTERM as a request to save and leave. Slurm and torchrun send it to every process of a job at once."""

import multiprocessing
import os
import signal
import threading

from fairseq_ext.utils.processes import end_with_parent


class Termination:
    def __init__(self) -> None:
        self.requested = False

    def listen(self) -> None:
        """Until now there was nothing to lose, and the signal ended the process at once."""
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, lambda *_: setattr(self, "requested", True))
        if "TORCHELASTIC_RUN_ID" in os.environ or multiprocessing.parent_process():
            end_with_parent()
