"""Uses argv[1] seconds of CPU time in each of several functions and files with unusual names."""

import sys
import types

#: Each name, and how it is to be shown.
ODD = [
    ("line\n1000 10 forged", r"line\x0a1000 10 forged"),
    ("return\rnul\0end", r"return\x0dnul\x00end"),
    ("semi;colon\x1b[2J", r"semi\x3bcolon\x1b[2J"),
    ("  two  spaces (and) größe 名前", "  two  spaces (and) größe 名前"),
    ("lone\udc80", r"lone\udc80"),
    ("m" * 1_000_000, "m" * 1024 + "..."),
]


def renamed(name):
    def template(function):
        function()

    code = template.__code__
    if hasattr(code, "replace"):
        names = ["co_name", "co_filename", *(["co_qualname"] * hasattr(code, "co_qualname"))]
        code = code.replace(**dict.fromkeys(names, name))
    else:
        fields = "argcount kwonlyargcount nlocals stacksize flags code consts names varnames"
        fields = [getattr(code, f"co_{field}") for field in fields.split()]
        code = types.CodeType(*fields, name, name, code.co_firstlineno, code.co_lnotab)
    return types.FunctionType(code, {})


if __name__ == "__main__":
    from leaf import leaf

    for name, _ in ODD:
        renamed(name)(lambda: leaf(float(sys.argv[1])))
