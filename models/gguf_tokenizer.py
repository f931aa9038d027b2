"""The tokenizer that a GGUF file's metadata describe."""

from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors
from tokenizers import pre_tokenizers as pre

from npuc.dialect.errors import NpuError
from npuc.models.settings import Settings

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LLAMA3 = ("llama-bpe", "llama3", "llama-v3")  # A word that is a token needs no merges there.
# What cuts a text into words, one pattern after the other.
_PATTERNS = {
    "gpt-2": [_GPT2],
    **{name: [r"\p{N}", _GPT2] for name in ("smollm", "starcoder", "refact")},
    **{name: [_WORDS.replace("DIGITS", r"\p{N}{1,3}")] for name in (*_LLAMA3, "smaug-bpe", "dbrx")},
    "qwen2": [_WORDS.replace("DIGITS", r"\p{N}")],
}


def read_gguf_tokenizer(metadata: Settings) -> tuple[Tokenizer, dict[str, Any]]:
    """And what `tokenizer_config.json` would say."""
    prefix = "tokenizer.ggml."
    own = {k.removeprefix(prefix): v for k, v in metadata.values.items() if k.startswith(prefix)}
    keys = Settings(own, metadata.source, prefix)
    keys.refuse_unless("model", ("gpt2", "llama"))
    tokens, is_bpe = _listed(keys, "tokens", str), keys.get("model") == "gpt2"
    vocabulary = {text: number for number, text in enumerate(tokens)}
    try:
        tokenizer = _byte_level(keys, vocabulary) if is_bpe else _sentence_piece(keys, tokens)
    except Exception as error:  # tokenizers raises the base class itself.
        if isinstance(error, NpuError):
            raise
        raise keys.error("merges", f"cannot be used: {error}") from None
    added = (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN)
    tokenizer.add_tokens(
        [
            AddedToken(text, normalized=False, special=kind != TokenType.USER_DEFINED)
            for text, kind in zip(
                tokens, _listed(keys, "token_type", int, len(tokens)), strict=True
            )
            if kind in added
        ]
    )
    settings = {"chat_template": metadata.get("tokenizer.chat_template")}
    for name in ("bos", "eos"):
        for number in keys.integers(f"{name}_token_id"):
            if not 0 <= number < len(tokens):
                raise keys.error(f"{name}_token_id", f"is {number}, past the last token")
            settings[f"{name}_token"] = tokens[number]
    if (
        keys.flag("add_bos_token", not is_bpe or keys.get("pre") in _LLAMA3)
        and "bos_token" in settings
    ):
        first = {
            "id": "first",
            "ids": keys.integers("bos_token_id"),
            "tokens": [settings["bos_token"]],
        }
        tokenizer.post_processor = processors.TemplateProcessing("first $A", special_tokens=[first])
    return tokenizer, settings


def _byte_level(keys: Settings, vocabulary: dict[str, int]) -> Tokenizer:
    keys.refuse_unless("pre", tuple(_PATTERNS))
    if keys.get("pre") is None:
        raise keys.error("pre", "is missing, so the file does not say how text is cut into words")
    merges = [each.partition(" ")[::2] for each in _listed(keys, "merges", str)]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=keys.get("pre") in _LLAMA3))
    splits = [pre.Split(Regex(pattern), "isolated") for pattern in _PATTERNS[keys.get("pre")]]
    tokenizer.pre_tokenizer = pre.Sequence([*splits, pre.ByteLevel(False, use_regex=False)])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentence_piece(keys: Settings, tokens: list[str]) -> Tokenizer:
    """It joins the neighbours that make the token with the best score, as BPE's ranks do."""
    vocabulary = {text: number for number, text in enumerate(tokens)}
    scores = _listed(keys, "scores", float, len(tokens))
    merges = [
        (text[:cut], text[cut:])
        for text in sorted(vocabulary, key=lambda text: -scores[vocabulary[text]])
        for cut in range(1, len(text))
        if text[:cut] in vocabulary and text[cut:] in vocabulary
    ]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    leads = keys.flag("add_space_prefix", True)
    steps = [*[normalizers.Prepend(_SPACE)] * leads, normalizers.Replace(" ", _SPACE)]
    tokenizer.normalizer = normalizers.Sequence(steps)
    back = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*back, *[decoders.Strip(" ", 1)] * leads])
    return tokenizer


def _listed(keys: Settings, key: str, kind: type, count: int | None = None) -> list[Any]:
    items = keys.get(key)
    if not isinstance(items, list) or not all(isinstance(each, kind) for each in items):
        raise keys.error(key, f"must be a list of {kind.__name__}")
    if count not in (None, len(items)):
        raise keys.error(key, f"has {len(items)} items, for {count} tokens")
    return items
