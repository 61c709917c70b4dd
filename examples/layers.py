"""A small program for callgrind: a calls b, b calls c, and each has a loop of known length."""


def c() -> None:
    for _ in range(3000):
        pass


def b() -> None:
    for _ in range(2000):
        pass
    c()
    c()
    c()


def a() -> None:
    for _ in range(1000):
        pass
    b()
    b()


if __name__ == "__main__":
    for _ in range(20):
        a()
