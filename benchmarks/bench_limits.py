"""How soon, and in how many characters, input past each limit of the language is refused."""

import tempfile
import time
from pathlib import Path

import numpy as np

import npuc as npu

X = np.ones(2000, np.float32)


def nested(depth):
    return (
        "".join(f"{' ' * n}for i{n} in loop(2):\n" for n in range(depth)) + " " * depth + "x += 1"
    )


BODIES = {
    "9 axes": "return x[None, None, None, None, None, None, None, None]",
    "a file of over 1 MiB": "return x  " + "#" * 2**20,
    "a sum of 250 KB in one line": "return x" + " + x" * 62_000,
    "125,000 brackets": "return " + "(" * 125_000 + "x" + ")" * 125_000,
    "endless recursion": "def f(t):\n    return f(t)\nreturn f(x)",
    "9 nested loops": nested(9),
    "33 carried values": "s = [x] * 33\nfor i in loop(2):\n    s = [t + 1 for t in s]",
    "65,537 unrolled iterations": "for i in range(65537):\n    pass",
    "a nest of 300 by 300 unrolled": "for i in range(300):\n    for j in range(300):\n        pass",
    "a list of 10^10": "return [0] * 10**10",
    "topk of 1,025": "return topk(x, 1025)",
    "a loop of 2^24 + 1": "for i in loop(2**24 + 1):\n    x += 1",
    "two nested loops of 2^24": "for i in loop(2**24):\n    for j in loop(2**24):\n        x += 1",
    "50,001 operations, unrolled": "for i in range(50001):\n    x = x + 1\nreturn x",
    "50,001 operations, written out": "x = x + 1\n" * 50_001 + "return x",
    "50,001 operations, written out in pairs": "x = exp(x) * 2\n" * 25_001 + "return x",
    "over 1,000,000 expressions": f"for i in range(60000):\n    n = {' + '.join('i' * 20)}",
    "a result of 16 GB": "return x[:, None, None] * x[:, None] * x[:1000]",
}


def refusal(path):
    start = time.process_time()
    try:
        with npu.options(device="sim"):
            npu.load(path).k(X.copy())
    except npu.NpuError as error:
        return time.process_time() - start, str(error)
    raise SystemExit(f"this was not refused:\n{path.read_text()[:200]}")


def main():
    print("| Input | CPU seconds | Characters |\n| --- | ---: | ---: |")
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "k.npu")).write_text("kernel k(x):\n    return x[0, 0]")
        refusal(path)  # So that no row pays for the imports.
        for name, body in BODIES.items():
            path.write_text("kernel k(x):\n" + "".join(f"    {n}\n" for n in body.splitlines()))
            seconds, message = refusal(path)
            print(f"| {name} | {seconds:.2f} | {len(message):,} |", flush=True)


if __name__ == "__main__":
    main()
