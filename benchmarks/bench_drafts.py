"""How many looked-up drafts SmolLM2 accepts, on the simulator, and that its text is unchanged."""

from speed_measured import SMALL_MODEL

import npuc as npu
from npuc.models import drafts

NEW_TOKENS = 64
LETTER = (
    "Thank you for your order. The parcel left our warehouse on Monday and should reach you within "
    "three working days. If it has not arived by Friday, please write to us and we will send "
    "another."
)
TASKS = {
    "editing": f"Repeat this text with its spelling corrected:\n\n{LETTER}",
    "free text": "Write a short story about a lighthouse.",
}


def main():
    tokenizer, model = (
        npu.models.Tokenizer(SMALL_MODEL),
        npu.models.load(SMALL_MODEL, max_seq_len=256),
    )
    print("| Task | Tokens | Steps | With a draft | Drafts accepted | Same text |")
    for name, text in TASKS.items():
        prompt = tokenizer.chat([{"role": "user", "content": text}])
        tokens, steps, drafted = [], 0, 0
        stream = model.stream(prompt, NEW_TOKENS, draft="lookup")
        while True:
            with npu.profile() as profile:
                token = next(stream, None)
            if token is None:
                break
            if tokens and profile.dispatches:
                steps, drafted = steps + 1, drafted + bool(drafts.looked_up(prompt + tokens))
            tokens.append(token)
        share = (len(tokens) - 1 - steps) / max(drafted * drafts.DRAFTED, 1)
        same = tokens == model.generate(prompt, NEW_TOKENS)
        print(
            f"| {name} | {len(tokens)} | {steps} | {drafted} | {share:.0%} | {same} |", flush=True
        )


if __name__ == "__main__":
    main()
