"""A language model's gated MLP as one kernel: one configuration, one dispatch, every step checked.

python examples/mlp.py           # offline, on seeded data
python examples/mlp.py --real    # downloads SmolLM2 (270 MB): its layer 0 on a real sentence
"""

import argparse
import sys

import numpy as np

import npuc as npu

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SENTENCE = "The river runs down from the mountains, through three towns, and into the grey sea."
HIDDEN, WIDTH = 576, 1536
TOLERANCE = 0.006  # Relative L2. Rounding to bf16 alone gives about 0.003.

TOKENS = npu.Dim("tokens")


@npu.jit
def mlp(x: npu.Tensor[[TOKENS, HIDDEN], npu.bf16], gate, up, down):
    return (npu.silu(x @ gate.T) * (x @ up.T)) @ down.T


def seeded_arguments(tokens=37):
    random = np.random.default_rng(0)
    x = random.standard_normal((tokens, HIDDEN))
    shapes = (WIDTH, HIDDEN), (WIDTH, HIDDEN), (HIDDEN, WIDTH)
    weights = [random.standard_normal(shape) / np.sqrt(shape[1]) for shape in shapes]
    return [array.astype(npu.bf16) for array in (x, *weights)]


def real_arguments(sentence):
    checkpoint = npu.models.Checkpoint(MODEL)
    ids = npu.models.Tokenizer(checkpoint.folder).encode(sentence)
    x = checkpoint.tensor("model.embed_tokens.weight")[ids]
    names = (f"model.layers.0.mlp.{part}_proj.weight" for part in ("gate", "up", "down"))
    return [x, *map(checkpoint.tensor, names)]


def in_float64(*arguments):
    x, gate, up, down = (array.astype(np.float64) for array in arguments)
    gates = x @ gate.T
    return (gates / (1 + np.exp(-gates)) * (x @ up.T)) @ down.T


def run(arguments, **options):
    """The relative error against float64, and the profile of the call."""
    with npu.options(**options):
        with npu.profile() as profile:
            y = mlp(*arguments)
        with npu.options(check=True):  # Checking stops after each step, so it gets its own call.
            mlp(*arguments)
    expected = in_float64(*arguments)
    return np.linalg.norm(y.astype(np.float64) - expected) / np.linalg.norm(expected), profile


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--real", action="store_true", help=f"use the weights of {MODEL}")
    parser.add_argument("--sentence", default=SENTENCE, help="the input, with --real")
    parser.add_argument("--target", choices=("npu1", "npu2"))
    parser.add_argument("--device", choices=("sim", "xrt"))
    options = parser.parse_args(argv)
    if not options.sentence:
        parser.error("the sentence is empty")

    arguments = real_arguments(options.sentence) if options.real else seeded_arguments()
    error, profile = run(arguments, target=options.target, device=options.device)
    data = f"layer 0 of {MODEL}" if options.real else "seeded data"
    print(f"Gated MLP, {HIDDEN} to {WIDTH} to {HIDDEN}, on {len(arguments[0])} tokens: {data}\n")
    print(profile)
    print("\ncheck passed: every step is within its error bound")
    print(f"relative L2 error against float64: {error:.2%} (limit {TOLERANCE:.1%})")
    return 0 if error <= TOLERANCE else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except npu.NpuError as error:
        sys.exit(f"error: {error}")
