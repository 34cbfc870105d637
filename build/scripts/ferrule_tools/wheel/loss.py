"""The record of something that a wheel lacks, or that its build was not given."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Loss:
    """One thing that a plain build on this machine might have had.

    Attributes:
        rule: `binary`, `extension`, `probe`, `sdist` or `version` for what the wheel lacks.
            `variable` or `files` for what was withheld from the build.
        name: The module, header, library, variable or path. An `allow` entry's `file` matches it.
        message: What happened, as a sentence.
        fix: What to do about it.
    """

    rule: str
    name: str
    message: str
    fix: str

    def __str__(self) -> str:
        return f"[{self.rule}] {self.message}\n    {self.fix}"

    def to_json(self) -> dict[str, str]:
        """The fields, by name."""
        return dict(vars(self))
