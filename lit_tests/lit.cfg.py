"""Runs the `RUN:` lines of the files below with the `npu-opt` that is installed beside lit."""

import os
import sys
from pathlib import Path

import lit.formats

config = globals()["config"]
root = Path(__file__).parent

config.name = "npuc"
config.test_format = lit.formats.ShTest()
config.suffixes = [".mlir", ".npu"]
config.excludes = ["Inputs"]
config.test_source_root = str(root)
config.test_exec_root = str(root.parent / "build" / "lit")
config.environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
config.environment["NPUC_CACHE_DIR"] = str(root.parent / "build" / "lit" / "cache")
config.substitutions.append((r"\bFileCheck\b", "filecheck"))
