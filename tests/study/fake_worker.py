"""Stands in for a run. `train.steps` says how it ends: 13 raises, 14 is killed, 15 diverges, 16 waits."""

import json
import os
import signal
import sys
import time
from pathlib import Path

for order in map(json.loads, sys.stdin):
    os.dup2(os.open(order["log"], os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    run_dir, steps, start = Path(order["config"]["run_dir"]), order["config"]["train"]["steps"], time.time()
    time.sleep(0.3)
    (run_dir / "pid").write_text(str(os.getpid()))
    with (run_dir / "calls.jsonl").open("a") as calls:
        print(json.dumps([os.environ.get("CUDA_VISIBLE_DEVICES"), start, time.time()]), file=calls)
    if steps == 13:
        raise MemoryError("out of memory")
    if steps == 14:
        os.kill(os.getpid(), signal.SIGKILL)
    if steps == 16:
        sys.exit(sys.stdin.read())
    names = ["dropless" if factor is None else str(factor) for factor in order["capacities"]]
    result = {"status": "finished", "evaluations": {name: {"val_bits_per_byte": 2.0} for name in names}}
    result = {"status": "diverged", "error": "It diverged."} if steps == 15 else result
    (run_dir / "result.json").write_text(json.dumps(result | {"format_version": 1}))
    print(flush=True)
