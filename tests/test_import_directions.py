"""The packages import each other in one direction only."""

import ast
from collections.abc import Iterator
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent

# What each folder may import, besides itself. "npuc" is the public names: the DSL.
ALLOWED = {
    "dialect": set(),
    "passes": {"dialect"},
    "compiler": {"dialect", "passes"},
    "simulator": {"dialect"},
    "runtime": {"dialect", "simulator"},
    "kernels": {"npuc", "dialect"},
    "models": {"npuc", "dialect", "kernels"},
}

# The parts of runtime/, lowest first. Each imports only those before it.
RUNTIME_LAYERS = [
    "cache",
    "options",
    "installed",
    "device",
    "arguments",
    "interpreter",
    "bounds",
    "stream",
    "toolchain",
    "storage",
    "linking",
    "profiling",
    "packed_weights",
    "devices",
    "execution",
    "mesh",
]


def imports(source: str) -> Iterator[str]:
    """The full name of everything that the source imports, in functions too."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "imports are absolute"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def folders_used(source: str) -> set[str]:
    names = [name.split(".") for name in imports(source)]
    return {
        parts[1] if len(parts) > 1 and parts[1] in ALLOWED else "npuc"
        for parts in names
        if parts[0] == "npuc"
    }


def sources(folder: str) -> dict[str, str]:
    return {
        path.relative_to(ROOT).as_posix(): path.read_text(encoding="utf-8")
        for path in (ROOT / folder).rglob("*.py")
    }


def test_every_form_of_import_is_seen() -> None:
    source = "import npuc as npu\nfrom npuc import passes\ndef f():\n  import npuc.runtime.device"
    assert folders_used(source) == {"npuc", "passes", "runtime"}


@pytest.mark.parametrize("folder", ALLOWED)
def test_a_folder_imports_only_those_below_it(folder: str) -> None:
    allowed = ALLOWED[folder] | {folder}
    used = {path: folders_used(source) for path, source in sources(folder).items()}
    assert used
    assert {path: names - allowed for path, names in used.items() if names - allowed} == {}


def runtime_layer(name: str) -> int:
    """The place of the most specific layer that holds a module or a name in it."""
    holding = [each for each in RUNTIME_LAYERS if f"{name}.".startswith(f"npuc.runtime.{each}.")]
    assert holding, f"{name} has no place in RUNTIME_LAYERS"
    return RUNTIME_LAYERS.index(max(holding, key=len))


def test_the_parts_of_the_runtime_are_layered() -> None:
    upward = [
        (path, name)
        for path, source in sources("runtime").items()
        for name in imports(source)
        if name.startswith("npuc.runtime.")
        and runtime_layer(name) > runtime_layer("npuc." + path.replace("/", "."))
    ]
    assert upward == []


def test_one_module_imports_the_mlir_wheel() -> None:
    importers = [
        path
        for folder in [*ALLOWED, "npuc"]
        for path, source in sources(folder).items()
        if any(name.split(".")[0] == "torch_mlir" for name in imports(source))
    ]
    assert importers == ["dialect/mlir.py"]


@pytest.mark.parametrize("folder", ["passes", "simulator", "runtime/linking"])
def test_only_the_interpreter_computes_with_a_meaning(folder: str) -> None:
    users = [
        path
        for path, source in sources(folder).items()
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Attribute) and node.attr == "meaning"
    ]
    assert users == []
