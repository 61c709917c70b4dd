"""The interpreters that are compared."""

from support.install import VERSIONS as OURS

#: These have their own support.
PEERS = ["3.12", "3.13"]
ALL = [*OURS, *PEERS]
