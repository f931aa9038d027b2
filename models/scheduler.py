"""Answers several requests at once, on a thread of its own. They share their decode steps."""

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from npuc.dialect.errors import NpuError
from npuc.models.contexts import Context, Pool
from npuc.models.drafts import Drafter
from npuc.models.generation import Choice, Generation


class QueueFull(NpuError):
    """As many requests wait as may."""


@dataclass(eq=False)
class Job:
    """`deliver` gets each token, and then None or the error. It runs on the scheduler's thread."""

    generation: Generation
    deliver: Callable[[Choice | Exception | None], None]
    is_cancelled: bool = False


class Scheduler:
    """A finished request's context stays in the cache, for a later one that begins like it."""

    def __init__(self, pool: Pool, most_waiting: int, drafter: Drafter | None = None) -> None:
        self._asked: dict[Context, int] = {}  # The length of each one's last prompt.
        self._idle = [Context(pool) for _ in range(pool.engine.setup.sequences)]  # Oldest first.
        self._limit, self._drafter = len(self._idle) + most_waiting, drafter
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []
        self._changed, self._is_closed = threading.Condition(), False
        self._thread = threading.Thread(target=self._work, name="npuc scheduler", daemon=True)
        self._thread.start()

    def submit(self, job: Job) -> None:
        with self._changed:
            if len(self.waiting) + len(self.running) >= self._limit:
                raise QueueFull(
                    f"{self._limit} requests are running or waiting, which is the limit"
                )
            self.waiting.append(job)
            self._changed.notify()

    def cancel(self, job: Job) -> None:
        """A running job's context is free after the step in progress."""
        with self._changed:
            job.is_cancelled = True
            if job in self.waiting:
                self.waiting.remove(job)

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        self._thread.join()

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self.waiting or self.running or self._is_closed)
                if self._is_closed:
                    return
                while self.waiting and self._idle:
                    self.running.append(job := self.waiting.popleft())
                    job.generation.begin(self._take_context(job.generation.prompt), reuse=True)
            self._step([job for job in self.running if not job.generation.tokens][:1])
            self._step([job for job in self.running if job.generation.tokens])

    def _take_context(self, prompt: list[int]) -> Context:
        """That of the same conversation, an empty one, a much alike one, or the least recent."""
        best = max(self._idle, key=lambda each: each.common(prompt))
        common, empty = best.common(prompt), [each for each in self._idle if not each.held]
        if empty and common < self._asked.get(best, 0):
            context = empty[0]
        else:
            context = best if 2 * common > best.held else self._idle[0]
        self._asked[context] = len(prompt)
        self._idle.remove(context)
        return context

    def _step(self, jobs: list[Job]) -> None:
        live, failure = [job for job in jobs if not job.is_cancelled], None
        try:
            if live[1:]:
                together = Generation.step_together([job.generation for job in live])
                results = [[choice] for choice in together]
            else:
                results = [job.generation.step(self._drafter) for job in live]
        except Exception as error:  # Whatever it is, it belongs to these requests alone.
            results, failure = [[] for _ in live], error
        for job, choices in zip(live, results, strict=True):
            for choice in choices:
                job.deliver(choice)
        for job in list(self.running):
            if job.is_cancelled or job.generation.is_done or (failure and job in live):
                with self._changed:
                    self.running.remove(job)
                    self._idle.append(job.generation.context)
                job.deliver(failure if job in live else None)
