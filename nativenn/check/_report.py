"""What the checker found, as data and as text."""

from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any

from nativenn.check._cases._case import Case
from nativenn.check._kernels.case import KernelCase
from nativenn.traits._kernel import KERNELS

_NAME = 2 + max(map(len, KERNELS))  # the width of the first column
_COLUMNS = f"{'result':9}{'cases':>6}{'bound used':>12}  oracle"
HEADING = f"{'operation':{_NAME}}{_COLUMNS}"


@dataclass(frozen=True)
class Failure:
    """One way in which an operation fails, shown on the smallest case that was found to."""

    operation: str
    problem: str
    """The kind of failure, such as ``"wrong values"`` or ``"crashed"``."""
    detail: str
    """What exactly went wrong, such as the worst element."""
    case: Case | KernelCase | None
    """``None`` for a call that a model made, and for a gradient."""
    call: str
    """The case's call, with shapes in place of tensors."""
    variants: tuple[str, ...]
    """The variants of the backend that fail so, the one shown first, if it has several."""
    count: int
    """How many of the operation's cases fail so."""
    pattern: str | None
    """What the wrong elements have in common."""
    conditions: tuple[str, ...]
    """What the failing cases have in common."""
    reproducer: str
    """Python that makes the failure happen again, if it has a case."""
    advice: str | None = None
    waiver: str | None = None
    """What waives the case that this was found on."""

    def __str__(self) -> str:
        return self._text("FAILED")

    def _text(self, word: str) -> str:
        case = self.case
        values, layout = case._in_words() if case else (None, None)
        rows = {
            "smallest case" if case else "call": self.call,
            "values": values,
            "layout": layout,
            "worst element" if self.problem == "wrong values" else "what happened": self.detail,
            "pattern": self.pattern,
            "fails only": ", ".join(self.conditions),
            "fails on": "; ".join(self.variants),
            "advice": self.advice,
            "to waive it": self.waiver and f"--waive {self.waiver}",
        }
        lines = [f"{word} {self.operation}: {self.problem}, in {counted(self.count, 'case')}"]
        lines += [f"  {name + ':':15}{text}" for name, text in rows.items() if text]
        if self.reproducer:
            lines += ["  to reproduce:", *(f"    {line}" for line in self.reproducer.splitlines())]
        return "\n".join(lines)


@dataclass
class Outcome:
    """How one operation did. A case counts once for each variant of the backend."""

    operation: str
    passed: int = 0
    failed: int = 0
    skipped: Counter[str] = field(default_factory=Counter)
    """How many cases were not run, by reason."""
    share: float = 0.0
    """The largest share of its bound that an element of a passing case used."""
    oracles: Counter[str] = field(default_factory=Counter)
    """How many cases each oracle judged."""
    failures: list[Failure] = field(default_factory=list)
    waived: list[Failure] = field(default_factory=list)
    """The failures of waived cases, which count neither as passed nor as failed."""
    lacks: str | None = None
    """The operation's trait, if the backend lacks it."""

    @property
    def status(self) -> str:
        """``"failed"``, ``"passed"``, or ``"skipped"`` if no case ran."""
        return "failed" if self.failed else "passed" if self.passed else "skipped"

    def __str__(self) -> str:
        return self._row(_NAME)

    def _row(self, width: int) -> str:
        waived = sum(failure.count for failure in self.waived)
        if self.status == "skipped":
            reason = f"{waived} waived" if waived else next(iter(self.skipped), "")
            return f"{self.operation:{width}}{'skipped':9}{reason}"
        used = f"{self.share:.0%}" if self.share else "exact"
        if self.failed:
            used = ""
        counts = {"failed": self.failed, "skipped": self.skipped.total(), "waived": waived}
        notes = [", ".join(f"{name} {count}" for name, count in self.oracles.items())]
        notes += [f"{count} {what}" for what, count in counts.items() if count]
        word = "FAILED" if self.failed else "ok"
        cases = self.passed + self.failed
        return f"{self.operation:{width}}{word:9}{cases:6}{used:>12}  {'; '.join(notes)}"


@dataclass
class Report:
    """The result of a check. Print it for a table, followed by each failure."""

    backend: str
    seed: int
    variants: list[str]
    """The ways of running the backend that were checked, such as its instruction sets."""
    unavailable: dict[str, str]
    """The ways that this machine cannot run, each with its reason."""
    outcomes: dict[str, Outcome] = field(default_factory=dict)
    bound: str = "elementwise"
    idle_waivers: list[str] = field(default_factory=list)
    """The waivers under which nothing failed."""
    precision: str | None = None
    """The precision that was asked for, in place of the tensors' own."""

    @property
    def ok(self) -> bool:
        """Whether nothing failed and something ran. Storage alone counts only if asked for."""
        kernels = [o for name, o in self.outcomes.items() if not _is_storage(name)]
        return not self.failures and any(o.passed for o in kernels or self.outcomes.values())

    @property
    def failures(self) -> list[Failure]:
        """Every way in which an operation fails."""
        return [failure for outcome in self.outcomes.values() for failure in outcome.failures]

    def to_dict(self) -> dict[str, Any]:
        """Return the report in types that JSON has."""
        operations = {
            name: vars(outcome)
            | {"status": outcome.status, "failures": list(map(asdict, outcome.failures))}
            | {"waived": list(map(asdict, outcome.waived))}
            for name, outcome in self.outcomes.items()
        }
        summary = {name: value for name, value in vars(self).items() if name != "outcomes"}
        return {"ok": self.ok} | summary | {"operations": operations}

    def summary(self) -> str:
        """Return what follows the table: the failures, all that was left out, and the totals."""
        outcomes = self.outcomes.values()
        how = f"seed {self.seed}"
        if self.bound == "normwise":
            how += ", normwise bound"
        if self.precision:
            how += f", precision {self.precision}"
        notes = [f"Checked: {'; '.join(self.variants) or 'nothing'} ({how})."]
        notes += [f"Not checked: {label}: {why}." for label, why in self.unavailable.items()]
        if any("numpy" in outcome.oracles for outcome in outcomes):
            notes.append("The oracle is numpy where reference is too slow or is under test.")
        lacking = [outcome.lacks for outcome in outcomes if outcome.lacks]
        if lacking:
            traits = ", ".join(dict.fromkeys(lacking))
            notes.append(
                f"Skipped {counted(len(lacking), 'operation')} of traits it lacks: {traits}."
            )
        notes += [f"Nothing failed under the waiver {text}." for text in self.idle_waivers]
        partly = sum((o.skipped for o in outcomes if o.status != "skipped"), Counter[str]())
        notes += [f"Skipped {counted(count, 'case')}: {why}." for why, count in partly.items()]
        totals = Counter(outcome.status for outcome in outcomes)
        word = "OK" if self.ok else "FAILED" if self.failures else "FAILED, as no operation ran"
        tally = ", ".join(f"{count} {status}" for status, count in totals.items())
        cases = counted(sum(outcome.passed + outcome.failed for outcome in outcomes), "case")
        notes.append(f"{self.backend}: {word}. Operations: {tally}; {cases} run.")
        waived = [failure._text("WAIVED") for outcome in outcomes for failure in outcome.waived]
        return "\n\n".join([*waived, *map(str, self.failures), "\n".join(notes)])

    def __str__(self) -> str:
        width = max([_NAME, *(2 + len(name) for name in self.outcomes)])
        rows = [outcome._row(width) for outcome in self.outcomes.values() if not outcome.lacks]
        return "\n".join([f"{'operation':{width}}{_COLUMNS}", *rows, "", self.summary()])

    def __repr__(self) -> str:
        return f"<Report: {self.summary().splitlines()[-1]}>"


def counted(number: int, noun: str) -> str:
    """Return a number with its noun."""
    return f"1 {noun}" if number == 1 else f"{number} {noun}s"


def _is_storage(name: str) -> bool:
    """An outcome may also bear the name of a layer or of a user's function."""
    return name in KERNELS and KERNELS[name].storage
