"""Real `stratckpt` processes that meet a mishap at a chosen moment.

A moment is the nth change to the disk, so a test can visit every one, in any run, at any speed.
"""

import errno
import itertools
import multiprocessing
import os
import signal
import sys

from stratckpt.cli.app import main

_CHANGES = {"os.mkdir", "os.remove", "os.rename", "os.rmdir", "os.truncate"}
_processes = multiprocessing.get_context("forkserver")
_SLOW_IMPORTS = ["jsonschema", "numpy", "pytest", "stratckpt.compat"]
_processes.set_forkserver_preload([__name__, *_SLOW_IMPORTS])


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def interrupt():
    os.kill(os.getpid(), signal.SIGINT)


def fill_disk():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def pause():
    os.kill(os.getpid(), signal.SIGSTOP)


def start(args, log, mishap=None, moment=0, *, among=None):
    """`among` counts only those changes, such as "write". Both streams go to the file `log`."""
    words = list(map(str, args))
    process = _processes.Process(target=_run, args=(words, log, mishap, moment, among), daemon=True)
    process.start()
    return process


def exit_code(process):
    process.join(120)
    if process.is_alive():
        process.kill()
        raise TimeoutError("stratckpt hangs")
    return process.exitcode


def _run(words, log, mishap, moment, among):
    fd = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    for stream in (1, 2):
        os.dup2(fd, stream)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    counter = itertools.count()

    def change(kind):
        if mishap and among in (None, kind) and next(counter) == moment:
            os.write(2, b"mishap\n")
            mishap()

    def audit(event, details):
        if event in _CHANGES or (event == "open" and details[2] & os.O_CREAT):
            change(event)

    def watched(kind, function):
        return lambda *args: change(kind) or function(*args)

    os.pwrite, os.fsync = watched("write", os.pwrite), watched("sync", os.fsync)
    sys.dont_write_bytecode = True
    sys.addaudithook(audit)
    sys.argv[1:] = words
    main()
