"""`moe submit train`: checks a run where its devices are not, and queues it unless it is queued or done."""

from moe.buckets.mirror import Mirror
from moe.cluster import slurm
from moe.config.capacity import capacity_in
from moe.config.schema import Config, ResolvedConfig, changes
from moe.errors import note, warn
from moe.files import is_url
from moe.runs.folder import RunFolder
from moe.runtime import setup
from moe.sources.dataset import remembering
from moe.study.jobs import on_abstract_mesh
from moe.training import own_inputs, preflight
from moe.training.building import build
from moe.training.hooks import named_callbacks
from moe.training.resolving import resolve
from moe.training.start import Origin, check_continuation


def _checked(given: Config, platform: str) -> ResolvedConfig:
    """Resolves a config, and raises what the trainer would before it compiles. It also prepares the data."""
    setup.keep_off_the_gpus()
    open_data = remembering()
    config = resolve(given, open_data=open_data)
    named_callbacks(config)
    with on_abstract_mesh(config, config.mesh.fewest_devices, platform):
        preflight.check_keys(config)
        check_continuation(config, has_given_optimizer=False)
        parts = build(config, platform, open_data)
        origin, corpus = Origin(config, parts), parts.data.corpus
        parts.cost(config, capacity_in(config, origin.branched_at + 1))
        if origin.folder.is_resumed_by(config, parts.data.hashes, corpus.record.changes if corpus else ()):
            own_inputs.check_unchanged(origin.folder, own_inputs.digests(config))
        for warning in parts.warnings(config, origin.ancestors):
            warn(warning)
    return config


def _ending(folder: RunFolder, config: ResolvedConfig) -> str | None:
    """Returns how the run has ended, if another job would change nothing."""
    if (mirror := Mirror.around(folder.path)) and mirror.lease().claim.leads:  # Not all of it is uploaded.
        return None
    if folder.summary() is not None and folder.config().train.steps == config.train.steps:
        return "is done"
    if (failure := folder.failure()) and not changes(folder.config(), config, ignored=()):
        return f"diverged at step {failure['step']} with this config (to try it again, delete its failure.json)"
    return None


def submit_run(given: Config, cluster: slurm.Cluster) -> None:
    config = _checked(given, cluster.platform)
    run_dir, devices, steps = str(config.run_dir), config.mesh.fewest_devices, config.train.steps
    # Only the keys that were given, since a run under way or a trunk fills in the others.
    work = given.model_dump(mode="json", exclude_unset=True)
    script, folder = cluster.script("train", run_dir, work, devices), RunFolder(run_dir)
    with cluster.alone_in(run_dir):
        job = dict(cluster.queue()).get(slurm.job_name(run_dir))
        saved = f"{max(folder.checkpoints.steps(), default=0):,} of {steps:,} steps are saved"
        if job:
            earlier = slurm.own_file(run_dir, "job.sh")
            if earlier.exists() and earlier.read_text(encoding="utf-8") != script:
                warn(f"The job keeps the config and options that it was given. To change them: scancel {job.job_id}")
            print(f"{run_dir} is in the queue already: {job}. {saved}.")
        elif ending := _ending(folder, config):
            print(f"{run_dir} {ending}, so there is nothing to queue.")
            return
        elif cluster.is_dry:
            print(script, end="")
            note(f"It would take {cluster.size_in_words(devices)}. {saved}.")
            return
        else:
            if not is_url(run_dir):
                with folder.locked():  # Refuses a run that trains outside Slurm, and a folder that is no run's.
                    pass
            job = cluster.submit("train", run_dir, work, devices)
            print(f"Queued {run_dir} as job {job.job_id}, with {cluster.size_in_words(devices)}. {saved}.")
    print(f"Its log is {slurm.log_file(run_dir)}")
