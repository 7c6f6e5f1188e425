"""The layout that docs/contributing.md describes: imports run one way, and a class's name is enough to find it."""

import ast
from collections import defaultdict
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "modules" / "loragraft"
ROOMS = [
    "errors",
    "host",
    "settings",
    "report",
    "files",
    "deltas",
    "solver",
    "adapters",
    "routes",
    "kernels",
    "layers",
    "calibration",
    "hosting",
    "convert",
    "graft",
    "__init__",
    "prompts",
    "demo",
    "cli",
    "__main__",
    "hosts",
]
"""Each imports only from those before it. Late imports and those for type checking count too."""
TREES = {path.relative_to(PACKAGE): ast.parse(path.read_text("utf-8")) for path in sorted(PACKAGE.rglob("*.py"))}


def room_of(path):
    return path.parts[0].removesuffix(".py")


def imported_modules(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "imports are absolute"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def imported_rooms(tree):
    for module in imported_modules(tree):
        package, *parts = module.split(".")
        if package == "loragraft":
            yield parts[0] if parts and parts[0] in ROOMS else "__init__"


def test_every_file_is_in_a_room():
    assert {room_of(path) for path in TREES} == set(ROOMS)


@pytest.mark.parametrize("room", ROOMS)
def test_a_room_imports_only_earlier_rooms(room):
    later = set(ROOMS[ROOMS.index(room) + 1 :])
    found = {
        path.as_posix(): later & set(imported_rooms(tree)) for path, tree in TREES.items() if room_of(path) == room
    }
    assert {path: rooms for path, rooms in found.items() if rooms} == {}


def test_no_host_imports_another():
    for path, tree in TREES.items():
        if room_of(path) == "hosts":
            hosts = {name.split(".")[2] for name in imported_modules(tree) if name.startswith("loragraft.hosts.")}
            assert hosts <= {path.parts[1]}, path


def test_no_class_name_occurs_twice():
    files = defaultdict(list)
    for path, tree in TREES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef):
                files[node.name.lstrip("_")].append(path.as_posix())
    assert {name: paths for name, paths in files.items() if len(paths) > 1} == {}
