"""Stand-ins for aiecc, Peano, bootgen and xclbinutil. They compile nothing.

`install` writes a small launcher for each, which runs this file. What they make has only the form
that the driver reads: an ELF with one segment of code, and for an xclbin a marked copy of the
design, which the pyxrt double runs on the simulator.
"""

import json
import re
import shlex
import shutil
import struct
import sys
from collections.abc import Sequence
from pathlib import Path

MARK = b"stand-in for an xclbin\n"
PEANO = ("opt", "llc", "clang")
DEFAULTS = {
    "commit": "3ca0193c",
    "peano": "clang version 21.0.0git (llvm-aie c9c5ecb7aaaa)",
    "program": 9000,  # Bytes, and `per_function` more for each match of `counted`.
    "per_function": 0,
    "counted": '"func.return"',
    "frame": 64,
    "error": "",  # For each design that holds the text `refused`.
    "refused": "",
    "rounding": 12,
    "needs": "",  # Text without which a design does not parse.
}
# The options of aiecc's CommandLineOptions.h that a build may need. A value follows `=`.
AIECC_OPTIONS = re.compile(
    r"--no-progress|-O[0-3]|--get-xclbin|--get=(elfs_\{0\}\.elf|opted_\{0\}\.ll|input_with_addresses\.mlir)"
    r"|--(xclbin-name|xclbin-kernel-name|output-dir|tmpdir|peano|xclbinutil-path)=.+"
)


def install(folder: Path, *, aiecc: bool = True, **settings: object) -> dict[str, str]:
    """Puts the tools under `folder`, and gives the environment in which npuc finds them."""
    programs = [folder / "peano" / "bin" / name for name in PEANO]
    programs += [folder / "bin" / name for name in ("bootgen", "xclbinutil", *["aiecc"] * aiecc)]
    for program in programs:
        program.parent.mkdir(parents=True, exist_ok=True)
        command = shlex.join([sys.executable, "-SI", __file__, str(folder), program.name])
        program.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        program.chmod(0o755)
    (folder / "settings.json").write_text(json.dumps(DEFAULTS | settings))
    return {"PATH": str(folder / "bin"), "PEANO_INSTALL_DIR": str(folder / "peano")}


def builds(folder: Path) -> int:
    """How many times the stand-in for aiecc has built something."""
    counter = folder / "builds"
    return counter.stat().st_size if counter.exists() else 0


def elf(program_bytes: int, functions: Sequence[str] = ()) -> bytes:
    """Each function has 16 bytes for each letter of its name."""
    header, entry, section, aie_machine = 52, 32, 40, 264
    names, symbols = b"", b""
    for name in functions:
        symbols += struct.pack("<3IBBH", len(names), 0, 16 * len(name), 0x12, 0, 1)
        names += name.encode() + b"\0"
    table = header + entry
    at = table + 2 * section
    start = at + len(symbols) + len(names)
    identity = b"\x7fELF\x01\x01\x01".ljust(16, b"\0")
    fields = struct.pack(
        "<HH5I6H", 2, aie_machine, 1, 0, header, table, 0, header, entry, 1, section, 2, 0
    )
    code = struct.pack("<8I", 1, start, 0, 0, program_bytes, program_bytes, 5, 16)
    sections = struct.pack("<10I", 0, 2, 0, 0, at, len(symbols), 1, 0, 4, 16)
    sections += struct.pack("<10I", 0, 3, 0, 0, at + len(symbols), len(names), 0, 0, 1, 0)
    return identity + fields + code + sections + symbols + names + bytes(program_bytes)


def _aiecc(arguments: list[str], settings: dict, folder: Path) -> None:
    *flags, source = arguments
    for flag in flags:
        if not AIECC_OPTIONS.fullmatch(flag):
            sys.exit(f"aiecc: Unknown command line argument '{flag}'")
    design = Path(source).read_text()
    if settings["needs"] not in design:
        sys.exit(f"{source}:3:1: error: an attribute is missing")
    if "--get-xclbin" not in flags:
        return
    with (folder / "builds").open("a") as counter:
        counter.write(".")
    if settings["error"] and settings["refused"] in design:
        sys.exit(f"some progress\n{source}:3:1: error: {settings['error']}")
    values = dict(flag.split("=", 1) for flag in flags if "=" in flag)
    out = Path(values["--output-dir"])
    functions = re.findall(r'function_type = .*, sym_name = "([^"]+)"', design)
    rounding = [
        f"call void @llvm.aie.set.ctrl.reg(i32 {n}, i32 {settings['rounding']})" for n in (1, 6)
    ]
    size = settings["program"] + settings["per_function"] * len(
        re.findall(settings["counted"], design)
    )
    for column, row in re.findall(r'sym_name = "memory_(\d)_(\d)"', design):
        core = f"core_{column}_{row}"
        (out / f"elfs_main_{core}").mkdir(parents=True)
        (out / f"elfs_main_{core}" / f"elfs_main_{core}.elf").write_bytes(elf(size, functions))
        body = "\n  ".join(["call void @leaf()", *rounding])
        bodies = f"define void @{core}() {{\n  {body}\n}}\ndefine void @leaf() {{\n}}\n"
        (out / f"opted_main_{core}.ll").write_text(bodies)
    if size > 16384:
        sys.exit("XAie_LoadElf failed: Overflow of program memory")
    (out / values["--xclbin-name"]).write_bytes(MARK + design.encode())


def _main(folder: Path, tool: str, arguments: list[str]) -> None:
    settings = json.loads((folder / "settings.json").read_text())

    def output(flag: str = "-o") -> Path:
        return Path(arguments[arguments.index(flag) + 1])

    sources = [Path(argument) for argument in arguments if argument.endswith(".ll")]
    if arguments == ["--version"]:
        versions = {"aiecc": f"aiecc\n  git SHA:  {settings['commit']}", "clang": settings["peano"]}
        print(versions.get(tool, "XRT Build Version: 2.21.0"))
    elif tool == "aiecc":
        _aiecc(arguments, settings, folder)
    elif tool == "opt":
        shutil.copy(sources[0], output())
    elif tool == "llc":
        output().write_bytes(b"")
        if "-pass-remarks-analysis=prologepilog" in arguments:
            for name in re.findall(r"(?m)^define [^@]*@([\w.]+)", sources[0].read_text()):
                remark = f"{settings['frame']} stack bytes in function '{name}'"
                print(f"remark: <unknown>:0:0: {remark}", file=sys.stderr)
    elif tool == "clang":
        output().write_bytes(elf(settings["program"]))
    else:
        output("--output" if tool == "xclbinutil" else "-o").write_bytes(MARK)


if __name__ == "__main__":
    _main(Path(sys.argv[1]), sys.argv[2], sys.argv[3:])
