"""What the doctor has found."""

import dataclasses
from collections.abc import Callable


@dataclasses.dataclass
class Findings:
    """`say` takes a line on something that works. A problem comes with its fix."""

    say: Callable[[str], None]
    problems: list[str] = dataclasses.field(default_factory=list)

    def problem(self, text: str) -> None:
        self.problems.append(text)
        self.say(f"problem: {text}")
