"""What the aligned adder costs the simulator, against a revision that added as IEEE 754 does.

It needs the project's git history, and SmolLM2-135M-Instruct.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
TOKEN = """
import time, timeit
import npuc as npu
model = npu.models.load("HuggingFaceTB/SmolLM2-135M-Instruct", device="sim")
print(min(timeit.repeat(lambda: model.decode(1), timer=time.process_time, number=1, repeat=6)))
"""


def token_seconds(folder, **environment):
    command = [sys.executable, "-c", TOKEN]
    return float(subprocess.check_output(command, cwd=folder, env=os.environ | environment))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("revision", nargs="?", default="50097b2")
    revision = parser.parse_args().revision
    with tempfile.TemporaryDirectory() as folder:
        source, site = Path(folder, "source"), Path(folder, "site")
        subprocess.run(["git", "clone", "-q", "--no-checkout", ROOT, source], check=True)
        subprocess.run(["git", "-C", source, "checkout", "-q", revision], check=True)
        install = ["-m", "pip", "install", "-q", "--no-deps", "--target", site, source]
        subprocess.run([sys.executable, *install], check=True)
        now, then = token_seconds(folder), token_seconds(folder, PYTHONPATH=str(site))
    print(f"A token of SmolLM2-135M: {now:.2f} s of CPU, {now / then:.1f} times {revision}'s")


if __name__ == "__main__":
    main()
