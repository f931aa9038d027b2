"""whisper-tiny writes down a sentence that espeak-ng says, in torch and then on the NPU."""

import subprocess

import torch
import transformers

NAME = "openai/whisper-tiny"
SENTENCE = "The weather is very nice today."
WAV_HEADER, SPOKEN_RATE, RATE = 44, 22_050, 16_000

wav = subprocess.run(
    ["espeak-ng", "-s", "130", "--stdout", SENTENCE], capture_output=True, check=True
)
samples = torch.frombuffer(bytearray(wav.stdout[WAV_HEADER:]), dtype=torch.int16) / 2**15
samples = torch.nn.functional.interpolate(
    samples[None, None], scale_factor=RATE / SPOKEN_RATE, mode="linear"
)
processor = transformers.AutoProcessor.from_pretrained(NAME)
features = processor(samples[0, 0].numpy(), sampling_rate=RATE, return_tensors="pt").input_features
model = transformers.WhisperForConditionalGeneration.from_pretrained(NAME, dtype=torch.bfloat16)


def transcribed() -> str:
    tokens = model.generate(features.bfloat16(), language="en", max_new_tokens=24)
    return processor.decode(tokens[0], skip_special_tokens=True)


print("torch:", transcribed())
model.model.encoder.forward = torch.compile(model.model.encoder.forward, backend="npuc")
model.forward = torch.compile(model.forward, backend="npuc")
print("npuc: ", transcribed())
