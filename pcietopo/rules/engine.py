"""The rules engine: a question holds rules in order, and the first that answers decides."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

from pcietopo.model.results import Reason

T = TypeVar("T", covariant=True)
Subject = TypeVar("Subject")


@dataclass(frozen=True)
class Answer(Generic[T]):
    value: T
    message: str
    certain: bool = True
    """False where a deciding fact was inferred or assumed, not read."""


@dataclass(frozen=True)
class Fired(Generic[T]):
    value: T
    reason: Reason
    certain: bool


Rule = Callable[[Subject], Answer[T] | None]


class Question(Generic[Subject, T]):
    def __init__(self) -> None:
        self.rules: dict[str, Rule[Subject, T]] = {}

    def rule(self, function: Rule[Subject, T]) -> Rule[Subject, T]:
        """Register a rule. Its public name is the function's, with hyphens."""
        self.rules[function.__name__.replace("_", "-")] = function
        return function

    def every_answer(self, subject: Subject) -> Iterator[Fired[T]]:
        for name, rule in self.rules.items():
            if (answer := rule(subject)) is not None:
                yield Fired(answer.value, Reason(rule=name, message=answer.message), answer.certain)

    def first_answer(self, subject: Subject) -> Fired[T] | None:
        return next(self.every_answer(subject), None)

    def decide(self, subject: Subject) -> Fired[T]:
        """For questions whose last rule always answers."""
        return next(self.every_answer(subject))
