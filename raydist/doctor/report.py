"""Collects what the doctor finds."""

import dataclasses
from collections.abc import Callable


@dataclasses.dataclass
class Findings:
    """Collects the problems that the doctor finds. `say` prints a line of the report."""

    say: Callable[[str], None]
    problems: list[str] = dataclasses.field(default_factory=list)

    def problem(self, text: str) -> None:
        """Records and prints a problem, whose text should include the fix."""
        self.problems.append(text)
        self.say(f"problem: {text}")
