"""The error for a trace file whose shape is unknown or wrong."""

from collections.abc import Callable


class ShapeError(ValueError):
    """A trace file does not state its shape, or does not have the shape that was given.

    The message names the arguments to give. They are kept separately, because the command line
    spells them differently from `Trace.load`.
    """

    def __init__(self, cause: str, *keywords: str) -> None:
        super().__init__(cause, *keywords)
        self.cause, self.keywords = cause, keywords

    def spelled(self, spell: Callable[[str], str]) -> str:
        """The message, with each argument's name passed through `spell`."""
        keywords = " and ".join(map(spell, self.keywords))
        return f"{self.cause}: give {keywords} or {spell('model')}"

    def __str__(self) -> str:
        return self.spelled(str)
