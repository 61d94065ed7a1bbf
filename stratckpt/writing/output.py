"""The output folder, which holds whole files or none whenever the command is stopped."""

import shutil
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import orjson

from stratckpt.checkpoint.model import Checkpoint
from stratckpt.errors import StratckptError
from stratckpt.planning.plan import Plan, Task
from stratckpt.storage.saving import save_document, sync_folder
from stratckpt.text import numbered, some
from stratckpt.writing.existing import earlier_output
from stratckpt.writing.journal import Journal, Replacing
from stratckpt.writing.locks import RankLocks
from stratckpt.writing.unfinished import MANIFEST, STATE_FOLDER, unwritten_files


class OutputFolder:
    """New files wait in the state folder while they would replace others, and go in together."""

    def __init__(
        self,
        root: Path,
        plan: Plan,
        own: Sequence[Task],
        source: Checkpoint,
        fingerprint: str,
        *,
        force: bool,
    ) -> None:
        self.root = root
        self._plan = plan
        self._own = own
        self._force = force
        self._state = root / STATE_FOLDER
        self._staging = self._state / "staged"
        self._journal = Journal(self._state, fingerprint, source)
        self._locks = RankLocks(self._state / "lock")
        self._is_staging = False

    def preview(self) -> list[Task]:
        """The tasks left to do. Raises if the folder is not this job's to write. Writes nothing."""
        if self._carries_on():
            return self._unfinished(self._own)
        self._replacing()
        return list(self._own)

    def claim(self) -> list[Task]:
        """Take the ranks for this process, and return the tasks left to do."""
        with self._locks.folder():
            if not self._locks.claim(task.rank for task in self._own):
                raise self._busy(f"some of {numbered('rank', (task.rank for task in self._own))}")
            if not self._carries_on():
                if not self._locks.is_alone():
                    raise self._busy("a different job")
                replacing = self._replacing()
                shutil.rmtree(self._staging, ignore_errors=True)
                self._journal.begin(replacing)
            self._is_staging = self._journal.replacing != "nothing"
            if not self._is_staging:
                self._open()
            self._clear_work()
        return self._unfinished(self._own)

    def work_folder(self, batch: Sequence[Task]) -> Path:
        folder = self._state / "work" / str(batch[0].rank)
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def accept(self, task: Task, paths: Sequence[Path]) -> None:
        """Take a task's files, which are whole and synced."""
        self._journal.sign(task, paths)
        if self._is_staging:
            self._staging.mkdir(exist_ok=True)
        for number, (file, path) in enumerate(zip(task.files, paths, strict=True)):
            path.replace(self._staged(task, number) if self._is_staging else self.root / file.name)
        if not self._is_staging:
            self._save(task.documents)

    def finish(self) -> list[Task]:
        """Put everything in place that can be. Returns the tasks that other commands still owe."""
        with self._locks.folder():
            self._clear_work()
            replacing = self._journal.replacing
            if replacing == "a whole" and (awaited := self._unfinished(self._plan.tasks)):
                return awaited
            if replacing != "nothing":
                self._remove_earlier_output()
                self._journal.record("nothing")
                self._open()
            self._publish()
            tasks = self._plan.tasks
            owed = [t for t in tasks if not all((self.root / f.name).exists() for f in t.files)]
            if not owed:
                self._save(self._plan.closing)
            self._sync()
            if not owed and self._locks.is_alone():
                self._clear_state()
            self._locks.close()
        return owed

    def close(self) -> None:
        self._locks.close()

    def _carries_on(self) -> bool:
        if not self._journal.exists:
            return False
        objection = self._journal.objection(self._own)
        if objection and not self._force:
            raise StratckptError(
                f"it holds an unfinished reshard with {objection}",
                where=self.root,
                hint="--force starts again; else repeat that command, or pick another output",
            )
        return not objection

    def _replacing(self) -> Replacing:
        """What is in the way of a new job. Raises if anything is, without --force."""
        earlier = earlier_output(self.root, self._plan)
        own = {file.name: file for task in self._own for file in task.files}
        others = set(self._plan.weight_names) - own.keys()
        in_the_way = sorted(name for name in earlier - others if not self._is_saved(name))
        if in_the_way and not self._force:
            raise StratckptError(
                f"the output exists: {some(in_the_way, 2)}",
                where=self.root,
                hint="--force replaces it",
            )
        if self._journal.exists and unwritten_files(self.root):
            return "a part"
        # Damaged ranks of this very output are mended where they are.
        if all(n in own and (self.root / n).stat().st_size != own[n].size for n in in_the_way):
            return "nothing"
        return "a whole"

    def _open(self) -> None:
        """Mark the folder unfinished, for stratckpt and for MindFormers, before any weights."""
        names = self._plan.weight_names
        save_document(self._state / MANIFEST, orjson.dumps(names))
        # MindFormers counts the rank folders, so it would take the first few for a smaller run.
        for folder in {(self.root / name).parent for name in names}:
            folder.mkdir(parents=True, exist_ok=True)
        self._save(self._plan.opening)
        for folder in (self._state, self.root):
            sync_folder(folder)

    def _remove_earlier_output(self) -> None:
        """All of it goes before any of the new comes, so that the two are never mixed."""
        earlier = sorted(earlier_output(self.root, self._plan))
        save_document(self._state / MANIFEST, orjson.dumps([*self._plan.weight_names, *earlier]))
        for name in earlier:
            (self.root / name).unlink()
        folders = {folder for name in earlier for folder in Path(name).parents[:-1]}
        for folder in sorted(folders, reverse=True):
            with suppress(OSError):  # It holds files of the user's.
                (self.root / folder).rmdir()

    def _publish(self) -> None:
        for task in self._plan.tasks:
            for number, file in enumerate(task.files):
                if self._journal.vouches_for(task, number, staged := self._staged(task, number)):
                    staged.replace(self.root / file.name)
            if (self.root / task.files[0].name).exists():
                self._save(task.documents)

    def _unfinished(self, tasks: Iterable[Task]) -> list[Task]:
        def is_finished(task: Task, number: int) -> bool:
            places = [self._staged(task, number)]
            if self._journal.replacing == "nothing":
                places.append(self.root / task.files[number].name)
            return any(self._journal.vouches_for(task, number, place) for place in places)

        return [t for t in tasks if not all(is_finished(t, n) for n in range(len(t.files)))]

    def _staged(self, task: Task, number: int) -> Path:
        return self._staging / f"{task.rank}.{number}"

    def _is_saved(self, name: str) -> bool:
        path, data = self.root / name, self._plan.documents.get(name)
        if data is None or not path.is_file() or path.stat().st_size != len(data):
            return False
        return path.read_bytes() == data

    def _save(self, documents: Mapping[str, bytes]) -> None:
        for name, data in documents.items():
            if not self._is_saved(name):
                save_document(self.root / name, data, via=self._state)

    def _sync(self) -> None:
        names = [name for task in self._own for name in (*task.documents, task.files[0].name)]
        folders = {folder for name in names for folder in Path(name).parents}
        for folder in sorted(folders, reverse=True):
            sync_folder(self.root / folder)

    def _clear_work(self) -> None:
        """Remove what killed commands and lost workers left of this command's ranks."""
        for task in self._own:
            shutil.rmtree(self._state / "work" / str(task.rank), ignore_errors=True)

    def _clear_state(self) -> None:
        """The lock and the job's record go last: until then the same command can carry on."""
        for folder in filter(Path.is_dir, list(self._state.iterdir())):
            shutil.rmtree(folder, ignore_errors=True)
        shutil.rmtree(self._state, ignore_errors=True)

    def _busy(self, what: str) -> StratckptError:
        return StratckptError(
            f"another command is writing {what} here",
            where=self.root,
            hint="wait for it, or give each command ranks of its own with --ranks",
        )
