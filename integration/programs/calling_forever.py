"""Calls a function forever, and imports nothing."""


def step():
    pass


print("ready", flush=True)
while True:
    step()
