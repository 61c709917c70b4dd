"""Prints whether SIGCHLD is ignored, and exits with status 7."""

import signal
import sys

print(signal.getsignal(signal.SIGCHLD) == signal.SIG_IGN)
sys.exit(7)
