"""The packages import each other in one direction only."""

import ast
from collections.abc import Iterator
from graphlib import TopologicalSorter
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

# The parts of a folder, lowest first. Each imports only those before it.
LAYERS = {
    "compiler": [
        "limits",
        "spelt_out",
        "frontend",
        "symbolic",
        "language",
        "elaborate",
        "source_file",
        "driver",
        "command_line",
        "expectations",
        "ir_text",
        "opt",
    ],
    "runtime": [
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
    ],
}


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


def module_of(path: str) -> str:
    return "npuc." + path.removeprefix("npuc/").removesuffix(".py").replace("/", ".")


@pytest.mark.parametrize("folder", LAYERS)
def test_the_parts_of_a_folder_are_layered(folder: str) -> None:
    def layer(name: str) -> int:
        return ["__init__", *LAYERS[folder]].index(name.split(".")[2])

    upward = [
        (path, name)
        for path, source in sources(folder).items()
        for name in imports(source)
        if name.startswith(f"npuc.{folder}.") and layer(name) > layer(module_of(path))
    ]
    assert upward == []


def test_no_modules_import_each_other_in_a_cycle() -> None:
    """`npuc` itself is left out: it loads its names at their first use."""
    modules = {
        module_of(path).removesuffix(".__init__"): source
        for folder in [*ALLOWED, "npuc"]
        for path, source in sources(folder).items()
    }
    graph = {
        module: {name if name in modules else name.rpartition(".")[0] for name in imports(source)}
        for module, source in modules.items()
        if module != "npuc"
    }
    order = list(TopologicalSorter(graph).static_order())  # A cycle raises, and is named.
    assert order.index("npuc.compiler.symbolic.tensor") < order.index("npuc.api")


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
