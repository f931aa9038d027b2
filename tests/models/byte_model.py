"""A small model whose tokens are bytes."""

import json
from pathlib import Path
from typing import Any

import tokenizers
from variants import write_config

TEMPLATE = (
    "{% for m in messages %}\n{{ m.role }}:{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
START, END = 256, 257


def configure(folder: Path, **settings: Any) -> None:
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def write_byte_model(tmp_path: Path) -> Path:
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    made = tokenizers.Tokenizer(tokenizers.models.BPE({c: n for n, c in enumerate(alphabet)}, []))
    made.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.decoder = tokenizers.decoders.ByteLevel()
    made.add_special_tokens(["<s>", "</s>"])
    made.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", START)]
    )
    made.enable_truncation(4)
    made.save(str(tmp_path / "tokenizer.json"))
    configure(tmp_path, chat_template=TEMPLATE, eos_token={"content": "</s>"})
    return write_config(tmp_path, vocab_size=258, num_hidden_layers=1)
