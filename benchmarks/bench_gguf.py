"""A seeded file of Llama 3.2 1B's shape in Q4_K_M: its loading, and its modelled decode."""

import os
import re
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

import gguf
import numpy as np
from bench_decoder import LLAMA_1B, POSITIONS, streamed_bytes
from speed_measured import IdleDevice
from tensors import gguf_rows

import npuc as npu
from npuc.dialect.machines import MACHINES
from npuc.models import Checkpoint
from npuc.runtime.devices import use_device


def write(path):
    """As llama.cpp mixes them: Q6_K for the embedding, and for V and down in half of the layers."""
    checkpoint, writer = Checkpoint(LLAMA_1B, 0), gguf.GGUFWriter(path, "llama")
    config = checkpoint.config
    writer.add_block_count(config.layers)
    writer.add_embedding_length(config.hidden)
    writer.add_feed_forward_length(config.mlp)
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.kv_heads)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.layers)
    for seed, (name, shape) in enumerate(checkpoint.shapes.items()):
        stored = names.get_name(name, [".weight"])
        if len(shape) == 1:
            writer.add_tensor(stored, np.ones(shape, np.float32))
            continue
        kind = "q6_k" if re.match(r"token|blk\.\d*[02468]\.(attn_v|ffn_down)", stored) else "q4_k"
        rows = np.tile(gguf_rows(kind, (32, shape[1]), seed, 0.02)[0], (shape[0] // 32, 1))
        writer.add_tensor(stored, rows, raw_dtype=gguf.GGMLQuantizationType[kind.upper()])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()


def load(path):
    size, start = path.stat().st_size, time.process_time()
    with use_device(IdleDevice()):
        with npu.profile() as loading:
            model = npu.models.load(path)
        print(
            f"load: {time.process_time() - start:.1f} s, {loading.packed_bytes / 1e6:.0f} MB packed"
        )
        model.prefill(range(POSITIONS - 3))
        for token in range(3):
            with npu.profile() as step:
                model.decode(token)
    peak = int(re.search(r"VmHWM:\D*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
    print(f"  peak {peak / 1e9:.2f} GB, file {size / 1e9:.2f} GB")
    print(f"  weights on the device: {streamed_bytes(model) / size:.2f} times the file")
    rate, bound = (
        1 / (step.modelled_seconds + step.host_seconds),
        MACHINES["strix"].ddr_bandwidth / size,
    )
    print(f"  modelled, with the host: {rate:.1f} tokens/s, {rate / bound:.0%} of reading the file")


def main():
    with tempfile.TemporaryDirectory() as folder:
        os.environ["NPUC_CACHE_DIR"] = folder
        for step in (write, load, load):
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                pool.submit(step, Path(folder, "model.gguf")).result()


if __name__ == "__main__":
    main()
