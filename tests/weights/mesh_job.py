"""What test_mesh.py runs on each rank: ROWS COLUMNS, and then a folder or a way to fail."""

import os
import sys

import numpy as np

import npuc as npu


def results(mesh):
    rng = np.random.default_rng(0)
    w, x = (rng.standard_normal((rows, 100)).astype(npu.bf16) for rows in (1027, 3))
    head = npu.kernels.LMHead(w, "bfloat8_b", mesh, max_columns=300)
    return head(x), head.argmax(x)


def main(rows, columns, action):
    if os.environ.get("PMI_RANK") == "1" and action == "raise early":
        raise RuntimeError("this rank never makes its mesh")
    mesh = npu.Mesh(int(rows), int(columns))
    if mesh.rank == 1 and action == "raise":
        raise RuntimeError("this rank fails")
    if mesh.rank == 1 and action == "exit":
        sys.exit()
    mesh.sum(mesh.replicate(np.ones(1)))
    logits, tokens = results(mesh)
    np.savez(f"{action}/{mesh.rank}.npz", logits=logits, tokens=tokens)


if __name__ == "__main__":
    main(*sys.argv[1:])
