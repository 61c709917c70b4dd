"""Calls a function for ever, and imports nothing."""


def step():
    pass


print("ready", flush=True)
while True:
    step()
