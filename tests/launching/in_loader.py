"""Runs the oracle's load_job.py on many jobs, and imports MindFormers only once.

It takes the oracle's folder, reads one request of JSON on each line, and answers true or false.
"""

import json
import os
import sys
from pathlib import Path

if __name__ == "__main__":
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    sys.path.insert(0, sys.argv[1])
    import load_job

    load_job.import_mindformers()
    for line in sys.stdin:
        request = json.loads(line)
        os.chdir(request["cwd"])
        held = Path("held").resolve()
        held.mkdir()
        # Reading a YAML changes MindFormers' defaults, so each job gets a process of its own.
        if not (child := os.fork()):
            is_loaded = False
            try:
                is_loaded = load_job.load_ranks(Path(request["job"]), held, request["ranks"])
            finally:
                os._exit(not is_loaded)
        print(json.dumps(os.waitpid(child, 0)[1] == 0), file=answers, flush=True)
