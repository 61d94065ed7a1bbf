"""What stratckpt must know of one kind of folder, to read it and to write it."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from stratckpt.checkpoint.model import Checkpoint
from stratckpt.findings import Problem
from stratckpt.forms.stored import Series, WholeSave
from stratckpt.jobs.loading import Loading
from stratckpt.models import Trainer
from stratckpt.options import Reading
from stratckpt.planning.plan import Plan
from stratckpt.planning.targeting import Assignment
from stratckpt.record.occupants import Occupants
from stratckpt.results import FormName
from stratckpt.risks import Risk
from stratckpt.storage.listing import files_in
from stratckpt.storage.location import Location
from stratckpt.weights.files import SUFFIXES


@dataclass(frozen=True)
class Request:
    """What an output is to hold."""

    source: Checkpoint
    """The tensors to write, after any views."""
    assignment: Assignment
    form: FormName
    remove_redundancy: bool = False
    part_bytes: int | None = None
    accepted: Collection[Risk] = ()
    stated_counters: Collection[str] = ()
    """Those that the user gave, and so vouches for."""
    may_resume: bool = True
    """False where no trainer is promised anything, so that counters need not be complete."""


class Form(ABC):
    """One kind of folder. Its traits are all that other packages may ask of it."""

    names: tuple[FormName, ...] = ()
    """What `--as` calls it."""
    title = "whole tensors"
    """What people call it."""
    trainers: tuple[Trainer, ...] = ()
    """The trainers that load it. With none it is a model folder: no optimizer state, no job."""
    loading: Loading | None = None
    """How a job's YAML says to load it. None if no job.yaml is written for it."""
    is_adapter = False
    """Whether it holds an adapter for a model, and not the model."""
    is_sharded = False
    """Whether it holds ranks' shards, as opposed to whole tensors."""
    can_drop_redundancy = False
    """Whether it can store each shard once, whatever its replicas."""
    needs_every_tensor = True
    """Whether an index describes every tensor, so that whoever writes a part must see them all."""
    holds_extras = False
    """Whether it has a place for `Checkpoint.extras` and `Checkpoint.side_files`."""
    is_recent = False
    """Whether MindFormers has saved it only since 1.7, when today's row orders became default."""
    needed_counters: tuple[str, ...] = ()
    """The counters without which a trainer cannot resume from it."""

    @property
    def name(self) -> FormName:
        return self.names[0]

    @property
    def is_model_folder(self) -> bool:
        """Whether it is for other programs than MindFormers' trainers."""
        return not self.trainers

    @property
    def has_parts(self) -> bool:
        """Whether `--part-size` says how its tensors are spread over files."""
        return not self.is_sharded

    @property
    def unit(self) -> str:
        """What one task of writing it is called."""
        return "rank" if self.is_sharded else "part"

    # Reading.

    @abstractmethod
    def recognises(self, path: Location) -> bool:
        """Whether a path is of this form. Those before it in `registry.FORMS` are asked first."""

    def series(self, path: Location, reading: Reading) -> Sequence[Series]:
        """Its saves by launch, the first launch first. By default, the one that `open` reads."""
        opener, files = partial(self.open, path, reading), partial(files_in, path, SUFFIXES)
        return [Series([WholeSave(path, opener, files)])]

    def open(self, path: Location, reading: Reading) -> Checkpoint:
        """Read the headers of a folder that holds one save. Other forms override `series`."""
        raise NotImplementedError

    def strategy_path(self, path: Location, reading: Reading) -> Location | None:
        """The strategy that its shards are read by, if it needs one and has one."""
        return None

    def saved_ranks(self, path: Location) -> Sequence[int]:
        """The ranks that have weights here, where names alone show them."""
        return ()

    # Validating.

    def is_run(self, folder: Location, reading: Reading) -> bool:
        """Whether a folder's files are to be checked together, and not each by itself."""
        return self.recognises(folder)

    def is_index(self, file: Location) -> bool:
        """Whether a file says what its folder holds, so that checking it checks the folder."""
        return False

    def resume_problems(self, path: Location, checkpoint: Checkpoint) -> Iterable[Problem]:
        """What would spoil a trainer's resume, though stratckpt can read every tensor."""
        return ()

    def why_not_loaded(
        self, load_path: Location, checkpoint: Checkpoint, file_name: str | None = None
    ) -> str | None:
        """Why a trainer with this load path would not take exactly this save. None if it would.

        `file_name` is the one that a job's `resume_training` may give.
        """
        is_own = load_path.resolve() == checkpoint.path.resolve()
        return None if is_own else f"it loads {load_path}, and the save is {checkpoint.path}"

    # Writing.

    @abstractmethod
    def plan(self, request: Request) -> Plan:
        """Lay out the output's files. Raises if they could not hold what a resume needs."""

    def load_path(self, root: Location) -> Location:
        """The part of an output that a loader is given."""
        return root

    def occupants(self, root: Location, request: Request, plan: Plan) -> Occupants:
        """Its files in `root` that the planned output would break, or be hidden by."""
        return Occupants()

    def with_suffix(self, file: Location, suffix: str) -> bytes | None:
        """A file of this form that names weight files, for when those get another suffix."""
        return None
