"""Names are the qualified ones of Python 3.12, on every version."""

import pytest
from support.files import names_in_output, qualnames
from support.lab import MAP
from support.machine import PROGRAMS
from support.matrix import BUILTIN_SUPPORT

CALLED = {
    "main.<locals>.defined_by_a_running_frame",
    "Outer.Inner.method",
    "Outer.Inner.method.<locals>.<listcomp>",
    "Outer.Inner.method.<locals>.<listcomp>.<listcomp>",
    "Outer.value",
    "Outer.value.<locals>.<lambda>",
    "Outer.value.<locals>.<lambda>.<locals>.<lambda>",
    "decorator.<locals>.wrapper",
    "Outer.decorated",
    "Outer.replaced",
    "Outer.größe",
    "factory",
    "factory.<locals>.Local",
    "factory.<locals>.Local.method",
    "factory.<locals>.Local.method.<locals>.<genexpr>",
    "made_global",
    "Big.m199",
}
DEFINING = {"<module>", "Outer", "Outer.Inner", "decorator", "main", "Big", "<genexpr>"}


@pytest.mark.parametrize("when", ["early", "late", "late frozen"])
def test_names_are_qualified(lab, python, version, when):
    script = PROGRAMS / "nesting.py"
    done = lab.run(python, script, *when.split(), env=MAP.env if when == "early" else {})
    names = names_in_output(lab, MAP, done.pid)
    found = set(qualnames(it for it in names if it.endswith(str(script)) or "::Big" in it))
    # From 3.12 on, a list comprehension is no longer a function.
    inlined = {it for it in CALLED if "<listcomp>" in it and version in BUILTIN_SUPPORT}
    # Functions that are running at the activation get their names as callers.
    others = DEFINING if when == "early" else {"<module>", "main"}
    assert found == (CALLED | others) - inlined


def test_new_code_does_not_get_the_name_of_freed_code(lab, python):
    done = lab.run(python, PROGRAMS / "api.py", "classes_made_while_off")
    found = [it for it in qualnames(names_in_output(lab, MAP, done.pid)) if it.endswith("run")]
    assert found == [f"Job{number}.run" for number in range(20)]
