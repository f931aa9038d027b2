"""Public models under `torch.compile`: how they are cut, their modelled time, and their errors.

It needs transformers, and fetches the checkpoints. The models are in bf16, with fast products.
With `--errors` they also run on the simulator, which takes minutes.
"""

import argparse
import copy
import time
import warnings
from unittest import mock

import torch
import transformers
from speed_measured import IdleDevice

import npuc as npu
from npuc.runtime.devices import use_device
from npuc.torch import compiler, report

OPTIONS = {"precision": "fast", "trust_versions": True}


def pretrained(name):
    return transformers.AutoModel.from_pretrained(name, dtype=torch.float32).eval()


def image(side):
    return {"pixel_values": torch.randn(1, 3, side, side)}


def tokens(batch, length):
    ids = torch.randint(1000, 20_000, (batch, length))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def vit():
    config = transformers.ViTConfig(image_size=(496, 528))  # 31 by 33 patches, and the class.
    inputs = {"pixel_values": torch.randn(1, 3, *config.image_size)}
    return transformers.ViTModel(config, add_pooling_layer=False).eval(), inputs


MODELS = {
    "ResNet-50, 224×224": lambda: (pretrained("microsoft/resnet-50"), image(224)),
    "DINOv2-small, 224×224": lambda: (pretrained("facebook/dinov2-small"), image(224)),
    "MiniLM, 64 sequences of 64": lambda: (
        pretrained("sentence-transformers/all-MiniLM-L6-v2"),
        tokens(64, 64),
    ),
    "whisper-tiny's encoder, 30 s": lambda: (
        pretrained("openai/whisper-tiny").encoder,
        {"input_features": torch.randn(1, 80, 3000)},
    ),
    "distilgpt2, 128 tokens": lambda: (
        pretrained("distilbert/distilgpt2"),
        tokens(1, 128) | {"use_cache": False},
    ),
    "ViT of 12 layers, 1,024 tokens, seeded": vit,
}


def narrowed(inputs):
    floats = {name for name, x in inputs.items() if torch.is_tensor(x) and x.is_floating_point()}
    return {name: x.bfloat16() if name in floats else x for name, x in inputs.items()}


def timed_row(model, inputs, verbose):
    spent, build = [], compiler.CompiledGraph

    def timed(*arguments):
        start = time.process_time()
        graph = build(*arguments)
        spent.append(time.process_time() - start)
        return graph

    compiled = torch.compile(model, backend="npuc", options=OPTIONS)
    with use_device(IdleDevice()), mock.patch.object(compiler, "CompiledGraph", timed):
        with report() as split, npu.profile() as first:
            compiled(**inputs)
        compiled(**inputs)
        start = time.process_time()
        with npu.profile() as later:
            compiled(**inputs)
        host = time.process_time() - start
    if verbose:
        print(split, later.timing.table(functions=5), sep="\n")
    seconds = later.modelled_seconds
    return [
        *(str(n) for n in (len(split.kernels), len(split.in_torch), later.configurations)),
        *(f"{each * 1e3:.1f} ms" for each in (seconds, seconds + host)),
        f"{sum(spent) + first.host_seconds:.0f} s",
    ]


def errors(exact, model, inputs):
    """Over eager bf16's, both as distances from eager f32."""
    expected = exact(**inputs)[0]

    def distance(run):
        torch.compiler.reset()
        return (run(**narrowed(inputs))[0].float() - expected).norm()

    own = [
        torch.compile(model, backend="npuc", options={"precision": p}) for p in ("exact", "fast")
    ]
    return [f"{distance(each) / distance(model):.2f}" for each in own]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="only the models with one of these words")
    parser.add_argument("--errors", action="store_true", help="in place of the times")
    parser.add_argument("--verbose", action="store_true", help="print the report and each step")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    times = "Kernels | Calls in torch | Loads in a later call | Modelled | With the host's time"
    head = "Exact | Fast" if options.errors else f"{times} | npuc's CPU in the first call"
    print(f"| Model | {head} |\n" + "| --- " * (2 + head.count("|")) + "|")
    for name, make in MODELS.items():
        if not options.words or any(word in name for word in options.words):
            torch.manual_seed(0)
            torch.compiler.reset()
            exact, inputs = make()
            model = copy.deepcopy(exact).bfloat16()
            with torch.no_grad():
                if options.errors:
                    few = {n: x[:2] if torch.is_tensor(x) else x for n, x in inputs.items()}
                    cells = errors(exact, model, few)
                else:
                    cells = timed_row(model, narrowed(inputs), options.verbose)
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
