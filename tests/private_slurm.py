"""A Slurm cluster of two nodes on loopback, with its own munge, all in one temporary folder."""

import contextlib
import getpass
import os
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

PATH = f"{os.environ['PATH']}:/usr/sbin"
IS_INSTALLED = all(shutil.which(name, path=PATH) for name in ("munged", "slurmctld", "slurmd", "sbatch"))
NODES = "first", "second"

_CONFIG = """
ClusterName=tests
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.socket,cred_expire=1
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
GresTypes=gpu
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=first NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]} CPUs=1 Gres=gpu:2
NodeName=second NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]} CPUs=1 Gres=gpu:2
PartitionName=DEFAULT Nodes=ALL
PartitionName=main Default=YES
PartitionName=graceful PreemptMode=CANCEL GraceTime=120
PartitionName=abrupt PreemptMode=CANCEL
PartitionName=urgent PriorityTier=2
"""


def wait_until(condition, explain=str, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, explain()
        time.sleep(0.2)


class Slurm:
    def __init__(self, folder):
        self.config = folder / "slurm.conf"
        self.environment = os.environ | {"SLURM_CONF": str(self.config), "PATH": PATH}  # Without it, clients ask DNS.

    def __call__(self, *command):
        return subprocess.run(command, env=self.environment, capture_output=True, text=True).stdout.strip()

    def jobs(self, fields="JobID", states="all"):
        """A row of these fields for each job, oldest first."""
        wide = ",".join(f"{field}:100" for field in fields.split())
        listing = self("squeue", "--noheader", "--sort=i", f"--states={states}", f"--Format={wide}")
        return [line.split() for line in listing.splitlines()]

    def is_idle(self):
        return not self("squeue", "--noheader")

    def clear(self):
        self("scancel", "--me")
        wait_until(self.is_idle)


@contextlib.contextmanager
def running():
    with contextlib.ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))  # A socket's path is short.
        slurm, log = Slurm(folder), cleanup.enter_context((folder / "daemons.log").open("w"))

        def start(*command):
            daemon = subprocess.Popen(command, env=slurm.environment, cwd=folder, stdout=log, stderr=log)
            cleanup.callback(daemon.wait)
            cleanup.callback(daemon.terminate)

        with contextlib.ExitStack() as held:
            ports = [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(3)]
        host = socket.gethostname().partition(".")[0]
        slurm.config.write_text(_CONFIG.format(host=host, ports=ports, user=getpass.getuser(), folder=folder))
        (folder / "gres.conf").write_text("Name=gpu File=/dev/zero\nName=gpu File=/dev/full\n")  # For Slurm to count.
        (folder / "munge.key").write_bytes(os.urandom(128))
        (folder / "munge.key").chmod(0o600)
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        start("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        explain = (folder / "daemons.log").read_text
        wait_until((folder / "munge.socket").exists, explain, 30)
        start("slurmctld", "-D")
        for node in NODES:
            start("slurmd", "-D", "-N", node)
        wait_until(lambda: slurm("sinfo", "--noheader", "--partition=main", "--format=%T %D") == "idle 2", explain, 60)
        cleanup.callback(slurm.clear)
        yield slurm
