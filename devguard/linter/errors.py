"""The errors that users see as one line, with exit status 2."""


class DevguardError(Exception):
    """Something stops the whole run: a bad flag, config or baseline."""


class SourceError(Exception):
    """One file cannot be checked or fixed. The others still are."""

    def __init__(self, cause: str, row: int = 0) -> None:
        super().__init__(cause, row)
        self.cause = cause
        self.row = row
