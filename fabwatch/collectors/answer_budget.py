"""Limits the bytes of HTTP answers, so that no source can use up the daemon's memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from fabwatch.util.errors import SourceError

MAX_ANSWER_BYTES = 512 << 20  # For all the HTTP answers that are held at one time.


@dataclass(eq=False)
class Answer:
    budget: "AnswerBudget"
    pieces: list[bytes] = field(default_factory=list)
    size: int = 0
    is_dropped: bool = False

    def add(self, piece: bytes) -> None:
        if not self.is_dropped:
            self.pieces.append(piece)
            self.budget.charge(self, len(piece))
        if self.is_dropped:
            raise SourceError(
                "its answer was dropped: it was the largest when the answers of all sources"
                f" together passed {self.budget.limit >> 20} MiB"
            )

    def body(self) -> bytes:
        self.add(b"")
        body, self.pieces = b"".join(self.pieces), []
        return body


class AnswerBudget:
    """Limits the bytes of all answers. Over the limit, the largest answer is dropped."""

    def __init__(self, limit: int) -> None:
        self.limit, self._spent = limit, 0
        self._answers: set[Answer] = set()

    @contextmanager
    def hold(self) -> Iterator[Answer]:
        """Open an answer that counts against the budget until the block ends. Parse it inside."""
        answer = Answer(self)
        self._answers.add(answer)
        try:
            yield answer
        finally:
            self._answers.remove(answer)
            self._release(answer)

    def charge(self, answer: Answer, size: int) -> None:
        answer.size += size
        self._spent += size
        while self._spent > self.limit:
            largest = max((x for x in self._answers if x.pieces), key=lambda x: x.size)
            largest.is_dropped = True
            self._release(largest)

    def _release(self, answer: Answer) -> None:
        self._spent -= answer.size
        answer.size, answer.pieces = 0, []


ANSWERS = AnswerBudget(MAX_ANSWER_BYTES)
