"""What `npuc serve` runs: OpenAI's API over a scheduler."""
