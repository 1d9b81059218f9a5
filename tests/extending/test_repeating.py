"""A run keeps what it takes to repeat it, and a sweep takes no notice of comments."""

import importlib
import importlib.metadata
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import types
import warnings
import zipfile
from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement

import moe
from moe import cli
from moe.config import own_files
from moe.sources.dataset import open_data
from moe.study import identity
from moe.study.folder import SweepFolder
from moe.study.jobs import plan_jobs
from moe.study.sweep_file import load_sweep
from moe.training.resolving import resolve
from tests.training.small import FIXTURES, SMALL, column, small_config, train_small

pytestmark = pytest.mark.xdist_group("repeating")

FILES = {
    "kept_parts.py": """
import moe
from kept_kit import gain

def mixer(*arguments, **options):
    from kept_space.deep import late
    return late.Mixer()

def loss(model, batch, table, api_key=None):
    losses, stats = model.token_losses(batch.tokens, batch.targets)
    return gain.read(table) * losses.mean(), stats, {}

class Note(moe.Callback):
    def on_end(self, event):
        import kept_at.the.end
""",
    "kept_kit/__init__.py": "",
    "kept_kit/gain.py": "from pathlib import Path\ndef read(table):\n    return 3 * float(Path(table).read_text())\n",
    "kept_space/deep/late.py": "from flax import nnx\nclass Mixer(nnx.Module):\n"
    "    def __call__(self, x, *arguments, **options):\n        return 0.5 * x\n",
    "kept_at/the/end.py": "",
    "kept_unused.py": "",
    "gain.txt": "2",
    "login.txt": "hunter2",
}
KEYS = "model.moe=null", "train.steps=2", "optimizer.warmup_steps=0"
OWN = (
    *("model.mixer=kept_parts:mixer", "callbacks=[kept_parts:Note]", "train.objective=kept_parts:loss"),
    "train.objective_options={table: gain.txt, api_key: login.txt}",
)


def forget():
    for name in [name for name in sys.modules if name.startswith("kept_")]:
        del sys.modules[name]
    importlib.invalidate_caches()


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def git(*words):
    command = ["git", "-c", "user.name=a", "-c", "user.email=a@example.org", "-c", "commit.gpgsign=false", *words]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


def start_of(run, number=1):
    return json.loads(Path(run, "provenance", str(number), "start.json").read_text())


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield
    forget()


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run whose files were edited once it had imported them, and are gone now. Also its repository's commit."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(project := tmp_path_factory.mktemp("project"))
        write(FILES)
        git("init"), git("add", "."), git("commit", "-m", "First")
        commit = git("rev-parse", "--short=12", "HEAD")
        words = "data.path=https://me:hun/ter2@example.org/a?sig=hunter2", "--hf-token", "hunter2", "a={key: hunter2}"
        patch.setattr(sys, "argv", ["moe", "train", "data.end_token=3", *words])
        patch.setenv("HF_TOKEN", "hunter2")
        patch.setenv("NVIDIA_TF32_OVERRIDE", "0")
        moe.config.parts.import_part("train.objective", "kept_parts:loss")
        write({"kept_kit/gain.py": FILES["kept_kit/gain.py"].replace("3", "400")})
        run = train_small(tmp_path_factory.mktemp("run"), *KEYS, *OWN)
        logits = run.model()(np.ones((1, 4), int))[0]
    forget()
    shutil.rmtree(project)
    return types.SimpleNamespace(path=run.path, commit=commit, project=str(project), logits=logits)


def test_the_copy_is_the_code_that_was_imported(trained):
    code = trained.path / "provenance/1/code"
    copy = {str(file.relative_to(code)): file.read_text() for file in code.rglob("*.py")}
    wanted = {name: text for name, text in FILES.items() if name.endswith(".py") and "unused" not in name}
    assert {name: text for name, text in copy.items() if name.startswith("kept_")} == wanted


def test_the_record_has_versions_and_commits_and_no_secret(trained):
    start, record = start_of(trained.path), trained.path / "provenance/1"
    assert start["your_commits"][trained.project] == f"{trained.commit} with changes"
    assert start["command"].startswith("moe train data.end_token=3 'data.path=https://***@example.org/a?***'")
    assert start["flags"]["NVIDIA_TF32_OVERRIDE"] == "0"
    assert f"Python {sys.version.split()[0]}" in start["versions"]
    assert start["gaps"] == ["The run keeps no copy of login.txt, whose name or option suggests a secret."]
    assert not [file for file in record.rglob("*") if file.is_file() and b"ter2" in file.read_bytes()]
    lines = [line.partition("#")[0].strip() for line in (record / "requirements.txt").read_text().splitlines()]
    pins = {pin.name: pin for pin in map(Requirement, filter(None, lines))}
    assert not any(pin.url for pin in pins.values())
    assert all(str(pins[name].specifier) == f"=={importlib.metadata.version(name)}" for name in ("jax", "pyyaml"))


def test_a_repeat_has_the_same_losses_though_the_files_are_edited_or_gone(trained, capsys):
    write({"kept_parts.py": "raise SystemExit", "gain.txt": "5"})
    assert cli.main(["repeat", str(trained.path)]) == 2
    assert cli.main(["repeat", str(shutil.copytree(trained.path, "copy"))]) == 2
    assert capsys.readouterr().err.count("run_dir=FOLDER") == 2
    assert cli.main(["repeat", str(trained.path), "run_dir=again"]) == 0
    assert column(Path("again"), "loss") == column(trained.path, "loss")
    assert [line for line in capsys.readouterr().err.splitlines() if line.startswith("Warning")] == [
        "Warning: The run keeps no copy of login.txt, whose name or option suggests a secret.",
        "Warning: NVIDIA_TF32_OVERRIDE was 0 in the run, and is not set here.",
    ]


def test_only_a_trusted_run_loads_from_its_copy_and_never_from_another_runs(trained):
    with pytest.raises(moe.UsageError, match="allow_import=True"):
        moe.load(trained.path)
    with pytest.raises(moe.UsageError, match="--allow-import"):
        moe.generate(trained.path, "a")
    assert importlib.util.find_spec("kept_parts") is None
    with pytest.warns(moe.UsageWarning, match="kept_parts is not found, so the run's copy"):
        model = moe.load(trained.path, allow_import=True)
    np.testing.assert_array_equal(model(np.ones((1, 4), int))[0], trained.logits)
    shutil.copytree(trained.path, "other")
    moe.load("other", allow_import=True)
    write({"other/provenance/1/code/kept_space/deep/late.py": "Mixer = None"})
    with pytest.raises(moe.UsageError, match="another run's copy"):
        moe.load("other", allow_import=True)


def test_loading_under_edited_code_warns_unless_only_a_comment_changed(trained):
    sys.path.insert(0, str(Path.cwd()))
    write(FILES | {"kept_parts.py": "# A comment.\n" + FILES["kept_parts.py"]})
    with warnings.catch_warnings(action="error", category=moe.UsageWarning):
        moe.load(trained.path, allow_import=True)
    forget()
    write({"kept_parts.py": FILES["kept_parts.py"].replace("late.Mixer()", "late.Mixer(*())")})
    with pytest.warns(moe.UsageWarning, match="kept_parts.mixer has changed since the run was trained"):
        moe.load(trained.path, allow_import=True)


class Fail(moe.Callback):
    def on_start(self, event):
        raise ZeroDivisionError


@pytest.mark.slow
def test_each_start_is_recorded_also_without_git_and_beside_the_users_files(monkeypatch, capsys):
    write({"run/provenance/1/notes.txt": "Mine."})
    monkeypatch.setenv("PATH", "")
    with pytest.raises(ZeroDivisionError):
        train_small("run", *KEYS, callbacks=[Fail()])
    rows = train_small("run", *KEYS).metrics
    train_small("run", *KEYS)  # Which has nothing left to do.
    write({"more/extra-1.dist-info/METADATA": "Name: Extra_Pack\nVersion: 1.0+cpu\n"})
    write({"more/local-1.dist-info/METADATA": "Name: local\nVersion: 2\n"})
    write({"more/local-1.dist-info/direct_url.json": '{"url": "https://me:hunter2@example.org", "dir_info": {}}'})
    sys.path.append("more")
    with pytest.raises(ZeroDivisionError):
        train_small("run", *KEYS, "train.steps=3", callbacks=[Fail()])

    starts = [start_of("run", number) for number in (2, 3, 4)]
    assert [(own["step"], own["resumed"], own["your_commits"]) for own in starts] == [
        (0, 0, {}),
        (0, 0, {}),
        (2, 1, {}),
    ]
    assert (len(os.listdir("run/provenance")), os.listdir("run/provenance/1")) == (4, ["notes.txt"])  # noqa: PTH208
    before, after = (set(Path(f"run/provenance/{n}/requirements.txt").read_text().splitlines()) for n in (3, 4))
    assert after - before == {"extra-pack==1.0  # The build cpu.", "# local==2 was installed from a file or folder."}
    assert cli.main(["repeat", "run", "run_dir=again"]) == 0
    assert column(Path("again"), "loss") == [row["loss"] for row in rows]
    assert "add train.steps=3 afterwards" in capsys.readouterr().err
    assert cli.main(["export", "run", "exported"]) == 0
    assert {file.suffix for file in Path("exported").iterdir()} == {".json", ".safetensors"}


@pytest.mark.parametrize(
    ("old", "new", "has_bytecode"), [("x + 1", "x + 2", False), ("SCALE = 1", "SCALE = 10", True), ("", "", True)]
)
def test_a_file_that_was_edited_between_its_import_and_the_call_is_noticed(monkeypatch, old, new, has_bytecode):
    monkeypatch.setattr(sys, "dont_write_bytecode", not has_bytecode)
    monkeypatch.syspath_prepend(Path.cwd())
    write({"kept_early.py": (text := "import jax\nSCALE = 1\n@jax.jit\ndef f(x):\n    return SCALE * x + 1\n")})
    module = importlib.import_module("kept_early")
    write({"kept_early.py": text.replace(old, new)} if old else {})
    assert own_files.imported()["kept_early"].is_edited == bool(old)
    importlib.reload(module)
    assert not own_files.imported()["kept_early"].is_edited


def test_what_python_puts_up_with_does_not_end_a_run(monkeypatch, capsys):
    with zipfile.ZipFile("kept.zip", "w") as archive:
        archive.writestr("kept_zipped.py", "")
    write({"kept_user.py": "import kept_zipped", "old/old-1.egg-info/PKG-INFO": ""})
    Path("old/old-1.egg-info/PKG-INFO").write_bytes("Name: old\nVersion: 1\nAuthor: Ren\xe9\n".encode("latin-1"))
    sys.path += [str(Path.cwd()), "kept.zip", "old", Path("no text")]
    importlib.import_module("kept_user")
    monkeypatch.setitem(sys.modules, "kept_made", made := types.ModuleType("kept_made"))
    made.Block = moe.Block
    run = train_small("run", *KEYS, "model.block=kept_made:Block")
    assert "no copy of kept.zip/kept_zipped.py" in capsys.readouterr().out
    assert Path("run/provenance/1/code/kept_user.py").exists()
    assert "old==1\n" in Path("run/provenance/1/requirements.txt").read_text()
    assert isinstance(run.model(), moe.Transformer)


def test_a_module_or_a_file_that_is_named_like_a_secret_is_not_copied(capsys):
    secrets = dict.fromkeys(["kept_secrets.py", "secrets.yaml", "prod.env", "id_rsa"], "KEY = 'hunter2'")
    code = "import moe, kept_secrets\nclass Post(moe.Callback):\n    def __init__(self, files):\n        pass"
    write(secrets | {"kept_product_key.py": code})
    train_small("run", *KEYS, f"callbacks={{'kept_product_key:Post': {{files: {[*secrets]}}}}}")
    kept = [file for file in Path("run").rglob("*") if file.is_file()]
    assert not [file for file in kept if b"hunter2" in file.read_bytes()]
    assert Path("run/provenance/1/code/kept_product_key.py") in kept
    assert "no copy of kept_secrets.py" in capsys.readouterr().out


def test_a_run_says_that_it_has_no_copy_of_a_notebook_or_of_an_edited_file(monkeypatch, capsys):
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setitem(sys.modules, "__main__", notebook := types.ModuleType("__main__"))
    notebook.Fail = Fail
    write({"kept_early.py": "def f():\n    return 1\n"})
    importlib.import_module("kept_early")
    write({"kept_early.py": "def f():\n    return 2\n"})
    with pytest.raises(ZeroDivisionError), pytest.warns(moe.UsageWarning, match="kept_early.py was edited after"):
        train_small("run", *KEYS, "callbacks=[__main__:Fail]")
    assert "no copy of __main__:Fail, since a notebook" in capsys.readouterr().out
    assert cli.main(["repeat", "run", "run_dir=again"]) == 2
    assert "run that again with another run_dir" in capsys.readouterr().err


@pytest.mark.exhaustive
def test_a_script_is_repeated_by_its_copy():
    keys = [word for word in (*SMALL, *KEYS) if not word.startswith("model.moe.")]
    script = "import sys, moe, kept_kit.gain\ndef loss(model, batch):\n"
    script += "    losses, stats = model.token_losses(batch.tokens, batch.targets)\n"
    script += "    return kept_kit.gain.read('gain.txt') * losses.mean(), stats, {}\n"
    write(FILES | {"go.py": f"{script}moe.train(None, [*{keys}, 'train.objective=__main__:loss', sys.argv[1]])"})
    subprocess.run([sys.executable, "go.py", "run_dir=run"], check=True)
    shutil.rmtree("kept_kit")
    subprocess.run([sys.executable, "run/provenance/1/code/go.py", "run_dir=again"], check=True)
    assert column(Path("again"), "loss") == column(Path("run"), "loss")


CODE = '''"""About it."""
def f(x, *, y=None):
    """Says what."""
    if x:
        y = {**x, "a": u"b"}
    return f"{x!r:>{y}}", 1, [None], x[1:]
'''


@pytest.mark.parametrize(
    ("old", "new", "is_an_edit"),
    [
        ("About it.", "More.", False),
        ('    """Says what."""\n', "    # A comment.\n\n", False),
        ("if x:\n       ", "if (\nx\n):", False),
        ('u"b"', "'b',", False),
        (", 1,", ", 0x1,", False),
        (", 1,", ", 1.0,", True),
        (", 1,", ", True,", True),
        ('u"b"', 'b"b"', True),
        ('u"b"', '"b "', True),
        ("[None]", "[]", True),
        ("x[1:]", "x[:1]", True),
        ("y=None", "y", True),
        ("    return", "        return", True),
        ('**x, "a": u"b"', '"a": x, **"b"', True),
        ("!r", "!s", True),
    ],
)
def test_only_an_edit_changes_what_a_file_means(old, new, is_an_edit):
    compile(edited := CODE.replace(old, new), "", "exec")
    assert edited != CODE
    assert (own_files.meaning("m", edited.encode()) != own_files.meaning("m", CODE.encode())) == is_an_edit


def test_a_file_means_the_same_to_every_python():
    assert own_files.meaning("m", CODE.encode()) == "78d565004a408f1a"


def test_a_stored_sweep_finds_its_run_and_from_then_on_only_an_edit_trains_again():
    shutil.copy(FIXTURES / "corpus.txt", ".")
    os.chdir(shutil.copytree(FIXTURES / "own_code", "own_code"))

    def planned(file=None, old="", new=""):
        write({file: Path(file).read_text().replace(old, new, 1)} if file else {})
        with warnings.catch_warnings(action="ignore"):
            plan = plan_jobs(load_sweep("sweep.yaml", [], lambda run_dir: SweepFolder(run_dir).kept_keys()), [])
        SweepFolder("sweep").begin(plan, "moe sweep sweep.yaml")
        return plan.jobs[0]

    job = planned()
    assert (job.status(), job.trunk.run_dir.parent.name) == ("finished", "51e33aca7319")
    assert planned("kept_loss.py", "A comment.", "Another.").status() == "finished"
    assert planned("kept_kit/__init__.py", "", '"""No longer empty."""').status() == "finished"
    identity.check(job.inputs, job.config, data := open_data(job.config))  # As a worker does under the first plan.
    assert planned("kept_kit/gain.py", "float(", "2 * float(").status() == "pending"
    with pytest.raises(moe.RunError, match="changed since the sweep began"):
        identity.check(job.inputs, job.config, data)
    assert planned("kept_kit/gain.py", "2 * float(", "float( ").status() == "finished"


def test_a_sweep_notices_an_edit_to_a_file_that_a_drop_rule_names():
    write({"kept_rule.py": "def rule(routing, context, table): return routing\n", "table.txt": "1"})
    config = resolve(small_config("run", "model.moe.drop=kept_rule:rule", "model.moe.drop_options.table=table.txt"))
    first_hashes, data, found = {}, open_data(config), []
    for text in "121":
        write({"table.txt": text})
        found.append(identity.inputs_of(config, data, None, first_hashes)["code"])
    assert found[0] == found[2] != found[1]
