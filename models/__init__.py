"""Language models: checkpoints, and a decoder written in the DSL."""

from npuc.models.checkpoint import Checkpoint
from npuc.models.config import Config
from npuc.models.generation import Choice
from npuc.models.model import Model, Sequence, load
from npuc.models.sampling import Sampler
from npuc.models.text import Tokenizer

__all__ = ["Checkpoint", "Choice", "Config", "Model", "Sampler", "Sequence", "Tokenizer", "load"]
