"""How long work is reported."""


class Progress:
    """Told about long work, perhaps from several threads. This one ignores it; subclass it."""

    def start(self, activity: str, total_bytes: int) -> None: ...

    def advance(self, nbytes: int) -> None: ...
