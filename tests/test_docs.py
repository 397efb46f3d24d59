import collections
import inspect
import json
import re
import shlex
import shutil

import pytest

import jaxrl
from jaxrl import extend
from jaxrl.cli import main, sweep, train, tune
from jaxrl.core.config.loading import config_class
from jaxrl.core.config.run import RunConfig
from jaxrl.core.config.settings import settings_of
from jaxrl.core.records import UserObjects
from jaxrl.core.registry import ALGORITHMS
from jaxrl.experiments.searches.outputs import Record
from jaxrl.experiments.searches.ranges import ranges_of
from jaxrl.training.setup import make_envs
from tests.helpers import ROOT, python

SETTINGS = ROOT / "docs/settings.md"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]

# A stand-in that sends nothing.
WANDB = """
import contextlib, types
@contextlib.contextmanager
def init(**options):
    rows = []
    yield types.SimpleNamespace(log=rows.append, define_metric=lambda name, step_metric: None)
    assert {"step", "loss", "eval/episode_return"} < set().union(*rows)
"""


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


def pages_with(language):
    return [pytest.param(page, id=page.name) for page in PAGES if blocks(page, language)]


@pytest.mark.slow
@pytest.mark.parametrize("page", pages_with("python"))
def test_a_pages_examples_run_in_order(page, tmp_path):
    (tmp_path / "wandb.py").write_text(WANDB)
    done = python("-c", "\n".join(blocks(page, "python")), cwd=tmp_path)
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("page", pages_with("py"))
def test_examples_that_need_a_new_process_run_alone(page):
    for block in blocks(page, "py"):
        done = python("-W", "error::UserWarning", "-c", block)
        assert done.returncode == 0, done.stderr


def tuned(config, folder, search, **options):
    ranges_of(config, search)
    return jaxrl.Search(config, {}, None, None, [Record(0, "complete", {}, 0.0, 1)])


@pytest.mark.slow
def test_the_commands_and_configs_in_the_docs_are_accepted(tmp_path, monkeypatch):
    (config,) = [block for page in PAGES for block in blocks(page, "toml")]
    (tmp_path / "my.toml").write_text(config)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.setattr(train, "_run", lambda config, *_: make_envs(config, UserObjects()))
    monkeypatch.setattr(train, "tune_cpu_for", lambda configs, num_runs: None)
    monkeypatch.setattr(sweep, "tune_cpu_for", lambda config, num_runs: None)
    member = jaxrl.Member(tmp_path, {}, 0, 0.0, None)
    monkeypatch.setattr(sweep.sweeping, "sweep", lambda *_, **__: jaxrl.Sweep([member]))
    monkeypatch.setattr(sweep, "plot", lambda *_: None)
    monkeypatch.setattr(tune, "tune_cpu_for", lambda configs, num_runs: None)
    monkeypatch.setattr(tune.searching, "tune", tuned)
    for name in ("light", "gravity", "a", "b", "short"):
        shutil.copytree(
            next(ROOT.glob("tests/runs/stored/format_1_sweep/gamma*")), tmp_path / "runs" / name
        )
    shutil.copytree(ROOT / "tests/runs/stored/format_1_amigo", tmp_path / "runs/amigo")
    shutil.copytree(
        ROOT / "tests/runs/stored/format_1_reinforce_attention", tmp_path / "runs/catch"
    )
    monkeypatch.setattr(train.cluster, "join", lambda *cluster: None)
    shell = "\n".join(block for page in PAGES for block in blocks(page, "sh"))
    commands = [
        line.removesuffix('"') if line.count('"') % 2 else line
        for line in re.findall(r"(?:^|&& |  |=\")jaxrl (.*)", shell.replace("\\\n", ""), re.M)
        if "--help" not in line
    ]
    assert len(commands) >= 5
    for command in commands:
        assert main(shlex.split(command, comments=True)) == 0, command


def settings_tables():
    """A table for each group of settings, and then one for what each algorithm adds."""
    algorithms = {name: config_class(name) for name in ALGORITHMS.built_in}
    groups = [x for x in map(vars(extend).get, extend.__all__) if inspect.isclass(x)]
    groups = [x for x in groups if issubclass(x, RunConfig) and x is not extend.Config]

    def row(owner, name, setting):
        users = {title: x for title, x in algorithms.items() if issubclass(x, owner)}
        by_value = collections.defaultdict(list)
        for title, cls in users.items():
            by_value[f"`{json.dumps(getattr(cls(), name))}`".replace("Infinity", "inf")].append(
                title
            )
        usual, *others = sorted(by_value, key=lambda value: -len(by_value[value]))
        defaults = "; ".join([usual, *(f"{x} in {', '.join(by_value[x])}" for x in others)])
        notes = [setting.doc]
        if choices := getattr(setting.choices, "built_in", setting.choices):
            notes += [f"One of {', '.join(f'`{x}`' for x in choices)}."]
        notes += ["`inf` turns it off."] * setting.inf_is_off
        return f"| `{name}` | {defaults} | {' '.join(notes)} |"

    tables = []
    for cls in [*groups, *algorithms.values()]:
        users = ", ".join(title for title, x in algorithms.items() if issubclass(x, cls))
        name = cls.__name__ if cls in groups else cls.algorithm
        lines = [f"## `{name}`\n", f"Used by {users}.\n"][: 1 + (cls in groups)]
        lines += ["| Setting | Default | Meaning |", "| --- | --- | --- |"]
        declared = (x for x in settings_of(cls).items() if x[0] in inspect.get_annotations(cls))
        inherited = {
            k: x.doc
            for base in cls.__bases__[::-1]
            if base is not object
            for k, x in settings_of(base).items()
        }
        lines += [row(cls, k, x) for k, x in declared if inherited.get(k) != x.doc]
        tables.append("\n".join(lines))
    return "\n\n".join(tables) + "\n"


def test_the_settings_reference_is_up_to_date():
    """`python -m tests.test_docs` writes it again."""
    assert SETTINGS.read_text(encoding="utf-8").endswith(settings_tables())


@pytest.mark.slow
def test_the_manual_builds_with_an_entry_for_every_public_name(tmp_path):
    done = python("-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    text = "".join(x.read_text("utf-8") for x in tmp_path.glob("reference/*/index.html"))
    modules = [jaxrl, *filter(inspect.ismodule, (getattr(jaxrl, x) for x in jaxrl.__all__))]
    names = [f"{module.__name__}.{name}" for module in modules for name in module.__all__]
    assert [name for name in names if f'id="{name}"' not in text] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?s)```.*?```", "", page.read_text(encoding="utf-8"))
    targets = re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


if __name__ == "__main__":
    introduction = SETTINGS.read_text(encoding="utf-8").partition("## ")[0]
    SETTINGS.write_text(introduction + settings_tables(), encoding="utf-8")
