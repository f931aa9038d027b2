"""MiniLM embeds a question and some answers, and ranks the answers by their nearness to it."""

import torch
import transformers

NAME = "sentence-transformers/all-MiniLM-L6-v2"
QUESTION = "How do I keep bread fresh?"
ANSWERS = [
    "The train leaves at a quarter past nine.",
    "Wrap the loaf in a cloth and store it somewhere cool.",
    "Yeast needs warmth to make dough rise.",
]

model = transformers.AutoModel.from_pretrained(NAME)
compiled = torch.compile(model, backend="npuc", options={"products": "bf16"})
tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
tokens = tokenizer([QUESTION, *ANSWERS], padding=True, return_tensors="pt")

with torch.no_grad():
    states = compiled(**tokens).last_hidden_state
vectors = torch.nn.functional.normalize((states * tokens.attention_mask[..., None]).sum(1))
for nearness, answer in sorted(zip(vectors[1:] @ vectors[0], ANSWERS, strict=True), reverse=True):
    print(f"{nearness:5.2f}  {answer}")
