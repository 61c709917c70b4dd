"""The runtime's modules import each other in one direction only."""

import graphlib
import re

from support.machine import ROOT

SOURCES = ROOT / "runtime/src"


def imports(folder):
    """Each pair of a module and a path that it names, both as tuples from the crate's root."""
    for file in folder.rglob("*.rs"):
        module = file.relative_to(folder).with_suffix("").parts
        module = module[:-1] if module[-1] in ("mod", "lib") else module
        code = re.sub(r"//.*", "", file.read_text().partition("\nmod tests {")[0])
        for start, group in re.findall(r"\b((?:crate|super)::(?:\w+::)*)(\w+|\{[^;]*)", code):
            for rest in re.findall(r"(?:^|[{,])\s*([\w:]+)", group):
                names = [it for it in (start + rest).split("::") if it]
                base = () if names[0] == "crate" else module[: -names.count("super")]
                yield module, (*base, *(it for it in names if it not in ("crate", "super")))


def test_a_module_imports_only_from_lower_layers():
    text = (SOURCES / "lib.rs").read_text()
    layers = {
        name: int(number)
        for number, names in re.findall(r"^//! (\d+)\. (.*?):", text, re.M)
        for name in re.findall(r"`(\w+)`", names)
    }
    assert set(layers) == set(re.findall(r"^mod (\w+);", text, re.M))
    found = [(a, b) for a, b in imports(SOURCES) if a and b[0] in layers.keys() - {a[0]}]
    assert found and [(a, b) for a, b in found if layers[b[0]] >= layers[a[0]]] == []


def test_every_file_is_a_declared_module():
    files = list(SOURCES.rglob("*.rs"))
    declared = {name for file in files for name in re.findall(r"\bmod (\w+);", file.read_text())}
    assert {file.stem for file in files} - declared <= {"lib", "mod"}


def test_the_modules_of_a_folder_form_no_cycle():
    graph = graphlib.TopologicalSorter()
    for module, path in imports(SOURCES):
        for depth, (ours, theirs) in enumerate(zip(module, path)):
            if ours != theirs:
                graph.add(module[: depth + 1], path[: depth + 1])
                break
    assert list(graph.static_order())
