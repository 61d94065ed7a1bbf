"""One weight file of whole tensors, or a folder of them that has no index."""

from stratckpt.checkpoint.model import Checkpoint
from stratckpt.errors import StratckptError
from stratckpt.forms import parts
from stratckpt.forms.form import Form, Request, note_only_tensors
from stratckpt.forms.saves import is_step, rank_folders
from stratckpt.options import Reading
from stratckpt.planning.plan import OutputFile, Plan, Task, contents_for
from stratckpt.storage.listing import files_in
from stratckpt.storage.location import Location
from stratckpt.strategy.loading import STRATEGY_FOLDER
from stratckpt.weights.files import SUFFIXES, WeightIndexer
from stratckpt.weights.kinds import kind_of_file


class Single(Form):
    def recognises(self, path: Location) -> bool:
        if not path.is_dir():
            return path.is_file() and kind_of_file(path).holds_weights
        if (path / STRATEGY_FOLDER).is_dir():
            return False
        loose = files_in(path, SUFFIXES)
        if any(file.suffix == ".safetensors" for file in loose):
            return True
        is_unclaimed = bool(loose) and not any("strategy" in file.name for file in loose)
        return is_unclaimed and self.recognises(loose[0])

    def open(self, path: Location, reading: Reading) -> Checkpoint:
        if path.is_dir():
            return parts.as_unsharded(parts.open_parts(path), reading)
        checkpoint = parts.as_unsharded(parts.open_file(WeightIndexer()(path)), reading)
        folder = path.absolute().parent
        siblings = rank_folders(folder.parent)
        if len(siblings) > 1 and folder in siblings.values() and not reading.whole:
            raise StratckptError(
                f"this is one rank's file of a run of {len(siblings)}, and may hold only slices",
                where=path,
                hint=f"give the folder {folder.parent}; or --whole, if its tensors are",
            )
        step = checkpoint.step
        if reading.step is not None and step and not is_step(step, reading.step):
            raise StratckptError(f"this is step {step}, not {reading.step}", where=path)
        return checkpoint

    def plan(self, request: Request, name: str = "-") -> Plan:
        """`name` is the file's whole path."""
        note_only_tensors(request.source)
        file_format = SUFFIXES[f".{request.form}"]
        contents = contents_for(request.source, file_format, request.assignment.entries[0])
        return Plan([Task(0, (OutputFile(name, contents),))])
