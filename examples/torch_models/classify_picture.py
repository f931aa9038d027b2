"""ResNet-50 names what a picture shows. Give a file, or it draws a checkerboard."""

import sys

import torch
import transformers
from PIL import Image

NAME = "microsoft/resnet-50"

model = transformers.AutoModelForImageClassification.from_pretrained(NAME, dtype=torch.bfloat16)
if sys.argv[1:]:
    picture = Image.open(sys.argv[1]).convert("RGB").resize((224, 224))
    pixels = torch.tensor(list(picture.tobytes())).view(224, 224, 3).permute(2, 0, 1) / 255
else:
    squares = torch.arange(224) // 28
    pixels = ((squares + squares[:, None]) % 2).expand(3, -1, -1)
mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]

with torch.no_grad():
    logits = torch.compile(model, backend="npuc")(((pixels - mean) / deviation)[None].bfloat16())[0]
for chance, label in zip(*logits[0].float().softmax(0).topk(3), strict=True):
    print(f"{chance:4.0%}  {model.config.id2label[int(label)]}")
