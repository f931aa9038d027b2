"""Say what was found, what is missing, and which device calls will use.

The report can be pasted into a bug: it shows the home folder as `~`.

The self-tests are checked kernels, simplest first: a copy, sums, products, signed and special
values, each function that npuc builds from simpler operations, softmax, the block formats,
attention, and two shapes on one configuration. A failure names what to suspect. Each builds an
xclbin the first time.

--build builds every version of every tile function for both targets, as many together as fit a
core, and prints each one's real and estimated size. A build that fails is halved until the function
is found.
"""

import argparse
import importlib.metadata
import os
import platform
from collections.abc import Iterator

import npuc as npu
from npuc.dialect.errors import NpuError
from npuc.dialect.target import DEFAULT_TARGET, TARGETS
from npuc.runtime.cache import default_cache
from npuc.runtime.installed.npu import locked_memory_limit, open_npu
from npuc.runtime.installed.tools import find_toolchain
from npuc.runtime.options import DEVICES, Options


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--test", action="store_true", help="also run the self-tests on the NPU")
    parser.add_argument(
        "--build", action="store_true", help="also build every tile function, which needs no NPU"
    )
    parser.add_argument("--device", choices=DEVICES, default="xrt", help="where the self-tests run")


def main(options: argparse.Namespace) -> None:
    for label, text in _findings():
        _show(label, text)
    if options.build:
        _build_functions()
    if options.test:
        _self_test(options.device)


def _findings() -> Iterator[tuple[str, str]]:
    packages = (f"{name} {importlib.metadata.version(name)}" for name in ("npuc", "torch-mlir"))
    yield "versions", f"{', '.join(packages)}, Python {platform.python_version()}"
    yield "system", platform.platform()
    found, toolchain = None, find_toolchain()
    try:
        found = open_npu()
        yield "ok", f"the NPU is {found.name}, an {found.target.name}"
    except NpuError as error:
        yield from (("missing", line.strip()) for line in error.message.splitlines())
    for tool in toolchain.tools:
        yield "missing" if not tool.path else "ok" if tool.as_pinned else "warning", tool.describe()
    if locked := locked_memory_limit():
        yield "note", f"`ulimit -l` lets XRT's buffers take only {locked // 2**20} MiB"
    cache = default_cache()
    yield "cache", f"{cache.folder}, {cache.size() / 2**20:.0f} of {cache.max_bytes >> 20} MiB"
    target = DEFAULT_TARGET if found is None else found.target
    if found is not None and not toolchain.missing:
        yield "calls use", f"the NPU ({target.name}); `npuc doctor --test` runs self-tests on it"
    else:
        yield "calls use", f"the simulator ({target.name})"


def _build_functions() -> None:
    from npuc.passes.core.library import every_version
    from npuc.self_build import build_all

    toolchain, failed = find_toolchain(), []
    if toolchain.missing:
        raise NpuError("\n  ".join(["the tile functions cannot be built:", *toolchain.missing]))
    for target in TARGETS.values():
        print(f"\nTile functions for {target.name}:")
        for built in build_all(every_version(target), target, toolchain):
            _show("FAILED" if built.failed else "ok", f"{built.name}: {built.report}")
            failed += [f"{built.name} on {target.name}"] * built.failed
    if failed:
        raise NpuError(f"{len(failed)} tile functions do not build, such as {failed[0]}")


def _self_test(device: str) -> None:
    from npuc.runtime.devices import resolve
    from npuc.self_test import ladder

    resolve(Options(device=device))  # Says what is missing once, and not for each test.
    print(f"\nSelf-tests on {'the NPU' if device == 'xrt' else 'the simulator'}:")
    failed = []
    for rung in ladder():
        try:
            with npu.options(device=device, check=True):
                rung.run()
            _show("ok", rung.name)
        except NpuError as error:
            failed.append(rung.name)
            _show("FAILED", f"{rung.name}: suspect {rung.suspect}\n{error}")
            if rung.essential:
                break
    if failed:
        raise NpuError(f"self-tests failed: {', '.join(failed)}")


def _show(label: str, text: str) -> None:
    home = os.path.expanduser("~").rstrip(os.sep)
    text = text.replace(home + os.sep, "~" + os.sep) if home else text
    print(f"{label:<10}", text.replace("\n", "\n" + " " * 11), flush=True)
