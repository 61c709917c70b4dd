"""Functions in every kind of scope. This is valid in Python 2.7 and 3, which must agree on their
qualified names."""


def decorate(function):
    # type: (object) -> object
    def wrapper(self):
        # type: (object) -> object
        return function(self)

    return wrapper


def outside(self):
    # type: (object) -> None
    pass


class Old:
    def method(self):
        # type: () -> list
        return list(it for it in [(lambda: self.__private())()])

    def __private(self):
        # type: () -> None
        pass


class New(object):
    outside = outside

    @property
    def value(self):
        # type: () -> None
        pass

    @staticmethod
    def static():
        # type: () -> None
        pass

    @classmethod
    @decorate
    def decorated(cls):
        # type: () -> None
        pass


def factory():
    # type: () -> object
    class Local(object):
        def method(self):
            # type: () -> None
            pass

    return Local()


local = factory()


def call_all():
    # type: () -> object
    return (
        Old().method(),
        New().outside(),
        New().value,
        New.static(),
        New.decorated(),
        local.method(),
    )
