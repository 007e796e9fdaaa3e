"""What `check_kernel` found."""

from dataclasses import dataclass, field

from nativenn.check._report import Report, counted

_MOST_LISTED = 4


@dataclass(repr=False)
class KernelReport(Report):
    """The result of a check of one kernel. Print it for each failure, and what was tried."""

    refused: dict[str, list[str]] = field(default_factory=dict)
    """For each error that the kernel raised, the calls: of sizes or layouts that were not given."""
    trivial: list[str] = field(default_factory=list)
    """What would pass in place of the first result: zeros, a constant, or an input."""
    trivial_in_range: list[str] = field(default_factory=list)
    """What else would, if only values within the examples' ranges were tried."""
    longest: int = 0
    """The longest axis of a case that passed."""

    def summary(self) -> str:
        """Return the failures, all that was left out, and the totals."""
        (outcome,) = self.outcomes.values()
        notes = [f"Checked: {'; '.join(self.variants)} (seed {self.seed})."]
        for error, calls in list(self.refused.items())[:_MOST_LISTED]:
            notes.append(f"The kernel refused {counted(len(calls), 'case')}, with {error}")
            notes += [f"  {call}" for call in calls[:_MOST_LISTED]]
        if len(self.refused) > _MOST_LISTED:
            notes.append(f"It raised {counted(len(self.refused) - _MOST_LISTED, 'other error')}.")
        notes += [f"Dropped {counted(n, 'case')}: {why}." for why, n in outcome.skipped.items()]
        if self.trivial:
            notes.append(f"WORTHLESS TASK: {' or '.join(self.trivial)} would pass as the result.")
        if self.trivial_in_range:
            answers = " or ".join(self.trivial_in_range)
            notes.append(f"Within the examples' range {answers} would pass, but not beyond it.")
        cases = counted(outcome.passed + outcome.failed, "case")
        if self.ok:
            notes.append(f"{self.backend}: OK. {cases}, with axes up to {self.longest}.")
        elif self.failures:
            notes.append(f"{self.backend}: FAILED in {outcome.failed} of {cases}.")
        else:
            notes.append(f"{self.backend}: FAILED, as no case could be judged.")
        return "\n\n".join([*map(str, self.failures), "\n".join(notes)])

    def __str__(self) -> str:
        return self.summary()
