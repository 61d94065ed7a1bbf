"""What `resume` remembers of a launch, beyond what the history needs."""

from dataclasses import asdict, dataclass, field, fields
from typing import Any

from stratckpt.forms.launches import Launch


@dataclass(frozen=True, kw_only=True)
class Notes:
    """The `notes` of a launch's record."""

    # The command.
    job: str = ""
    """A digest of the values of the user's job."""
    line: str = ""
    """A digest of that and of the options."""
    skip_batches: int = 0
    """If not 0, the record's last skip was made at this launch's save."""
    new_batch: int | None = None
    accept: list[str] = field(default_factory=list)

    # What the user's job stated, to tell an edit of it.
    job_batch: int | None = None
    job_dp: int | None = None
    job_data_skip: int | None = None

    # The launch.
    setting: dict[str, Any] = field(default_factory=dict)
    batch_size: int = 0
    resharded: bool = False
    files: str = ""
    """A digest of the sizes and times of the files that it loads, as they were found finite."""
    in_place: str | None = None
    """The name of the save that it loads, if that was not copied."""

    @classmethod
    def of(cls, launch: Launch | None) -> "Notes":
        known = {one.name for one in fields(cls)}
        return cls(**{k: x for k, x in (launch.notes if launch else {}).items() if k in known})

    def as_json(self) -> dict[str, Any]:
        return asdict(self)
