"""Language models: checkpoints, and a decoder written in the DSL."""

from npuc.models.checkpoint import Checkpoint
from npuc.models.config import Config
from npuc.models.model import Model, load
from npuc.models.text import Tokenizer

__all__ = ["Checkpoint", "Config", "Model", "Tokenizer", "load"]
