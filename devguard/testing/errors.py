"""The errors that the checks raise."""

from devguard.testing.frames import Site


class DeviceSafetyError(AssertionError, RuntimeError):
    """Code did something that fails, or races, on a machine with several GPUs."""

    def __init__(self, problem: str, filename: str = "<unknown>", lineno: int = 0) -> None:
        super().__init__(problem, filename, lineno)
        self.problem, self.filename, self.lineno = problem, filename, lineno
        self.site = Site(filename, lineno)
        self.expected = False  # a test asked for it, as with `pytest.raises`

    @classmethod
    def at(cls, site: Site, problem: str) -> "DeviceSafetyError":
        error = cls(problem, site.filename, site.line)
        error.site = site
        return error

    def __str__(self) -> str:
        return f"{self.filename}:{self.lineno}: {self.problem}"


class NothingCheckedError(DeviceSafetyError):
    """No kernel was launched with its tensors on the other device, so nothing was shown."""
