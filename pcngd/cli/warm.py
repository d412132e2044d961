"""The first module that a sweep's fork server imports. Importing it sets that process up, so nothing else may."""

import gc
import os
import signal

from pcngd.cli.processes import STOP_SIGNALS
from pcngd.runner.help import options_by_topic

# The server must outlive a signal, to tell how its children ended. Blocked, unlike ignored, a new child loses none.
signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)

# A collection would walk all that the libraries have made, and so copy the server's memory into each child.
gc.disable()
os.register_at_fork(before=gc.freeze, after_in_child=gc.enable)

options_by_topic()  # imports the built-in algorithms
