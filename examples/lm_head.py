"""A language model's head in bfloat8_b, sharded over meshes of devices.

python examples/lm_head.py                          seeded weights, on four meshes
python examples/lm_head.py --model HuggingFaceTB/SmolLM2-135M-Instruct --mesh 1x8
mpiexec -n 4 python examples/lm_head.py --mesh 2x2  one device to a rank
"""

import argparse
import re
import sys

import numpy as np

import npuc as npu

MESHES = [(1, 1), (1, 2), (1, 8), (8, 4)]
LEAST_CORRELATION = 0.99
# Of the terms' magnitudes: sums in f32, and 16 bits of each q8_0 weight.
ELEMENT_BOUND = 2.0**-15


def head_weight(options):
    if options.model:
        checkpoint = npu.models.Checkpoint(options.model)
        tied = checkpoint.config.tied
        return checkpoint.tensor("model.embed_tokens.weight" if tied else "lm_head.weight")
    drawn = np.random.default_rng(0).standard_normal((options.vocabulary, options.hidden), "f4")
    return (0.05 * drawn).astype(npu.bf16)


def stands_for(array, format):
    return npu.quantize(array, format).numpy().astype(np.float32)


def run(options):
    meshes = [npu.Mesh(*shape) for shape in options.mesh or MESHES]
    weight = head_weight(options)
    x = np.random.default_rng(1).standard_normal((1, 1, 32, weight.shape[1])).astype(npu.bf16)
    unquantised = x.astype(np.float32) @ weight.astype(np.float32).T
    rounded_x, rounded_w = stands_for(x, options.activations), stands_for(weight, options.format)
    expected = rounded_x.astype(np.float64) @ rounded_w.T
    bound = ELEMENT_BOUND * (abs(rounded_x) @ abs(rounded_w).T)

    while meshes:
        mesh = meshes.pop(0)  # Its devices' memory goes with it.
        with npu.profile() as profile:
            head = npu.kernels.LMHead(
                weight,
                options.format,
                mesh=mesh,
                max_columns=options.max_columns,
                cache_dir=options.cache_dir,
                prefetch=not options.no_prefetch,
                activations=options.activations,
            )
            logits = head(x)
        correlation = np.corrcoef(logits.ravel(), unquantised.ravel())[0, 1]
        if mesh.rank == 0:
            print(
                f"{mesh}: pieces {head.pieces} x {head.piece_columns}, "
                f"packed {profile.packed_bytes:,} bytes, correlation {correlation:.5f}, "
                f"largest error {np.abs(logits - expected).max():.2g}"
            )
        if not correlation >= LEAST_CORRELATION:
            raise npu.NpuError(f"the correlation is below {LEAST_CORRELATION}")
        if not (np.abs(logits - expected) <= bound).all():
            raise npu.NpuError("a logit differs from the product with the dequantised weights")
        if not np.array_equal(head.argmax(x), logits.argmax(-1)):
            raise npu.NpuError("the devices' argmax is not that of the logits")


def mesh_shape(text):
    if not (match := re.fullmatch(r"(\d+)x(\d+)", text)):
        raise argparse.ArgumentTypeError("write a mesh as ROWSxCOLUMNS, such as 8x4")
    return int(match[1]), int(match[2])


def size(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return int(text)


def main(arguments=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--model", help="a Hugging Face name or folder, whose head to use")
    parser.add_argument("--vocabulary", type=size, default=4099)
    parser.add_argument("--hidden", type=size, default=576)
    parser.add_argument("--mesh", type=mesh_shape, nargs="+", help="default: 1x1 1x2 1x8 8x4")
    parser.add_argument("--max-columns", type=size, default=1024)
    parser.add_argument("--format", default="bfloat8_b", help="or bf16, q8_0, q4_0")
    parser.add_argument("--activations", choices=["bfloat8_b", "bf16"], default="bfloat8_b")
    parser.add_argument("--cache-dir", help="for the packed weights; default: npuc's cache")
    parser.add_argument("--no-prefetch", action="store_true")
    parser.add_argument("--target", choices=["npu1", "npu2"])
    options = parser.parse_args(arguments)
    try:
        with npu.options(**{"target": options.target} if options.target else {}):
            run(options)
    except npu.NpuError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
