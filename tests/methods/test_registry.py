import ast
import json
import re
import sys

import pytest

from refine_core import AuditedJob, InputError, MetricSpec, Stage
from refine_core.methods import registry
from refine_core.methods.registry import own_methods, stages_of
from tests.helpers import ROOT, call, job_of
from tests.methods.packages import on_path, write_package  # noqa: F401

RECIPE = """
from refine_core import *
class Own(AuditedJob):
    sft: Sft = Sft()
    rl: RewardedGrpo = RewardedGrpo()
def stages(job):
    data = JobData.problems(job)
    audit = audit_stage(job, data, ["rl"])
    return {}
METHOD = Method(Own, stages)
"""


@pytest.fixture
def install(tmp_path, on_path):  # noqa: F811
    names = []

    def install(name, method, code):
        names.append(name)
        on_path(write_package(tmp_path, name, method, code))

    yield install
    for name in names:
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("import gone", "ModuleNotFoundError: No module named 'gone'"),
        ("def (", "SyntaxError"),
        ("raise SystemExit(1)", "SystemExit"),
        ("OTHER = 1", "AttributeError"),
        ("METHOD = 1", "TypeError: faulty:METHOD is not a refine_core.Method"),
    ],
)
def test_a_broken_package_fails_only_its_own_jobs(install, code, cause):
    install("faulty", "mine", code)
    with pytest.raises(InputError, match=f"'mine' of the package faulty does not load: {cause}"):
        job_of("mine")
    assert "package faulty does not load" in call("init", "mine", code=2).stderr
    assert "method: sft" in call("init", "sft").stdout
    done = call("schema")
    assert json.loads(done.stdout)["properties"]["method"]["enum"] == [*own_methods()]
    assert "package faulty does not load" in done.stderr


def test_only_the_package_that_a_job_names_is_imported(install):
    install("idle", "mine", RECIPE.format("[audit]"))
    stages_of(job_of("sft"))
    assert "mine" in call("init", "--help").stdout
    call("ask", "--help")
    assert "idle" not in sys.modules
    assert "model: Hugging" in call("init", "mine").stdout
    assert "idle" in sys.modules


def test_a_starter_with_an_unknown_key_is_refused(install):
    install("typo", "mine", RECIPE.format("[audit]").replace("stages)", "stages, 'stf: {}')"))
    assert "starter: unknown key 'stf'" in call("init", "mine", code=2).stderr


def test_two_packages_cannot_share_a_name(install):
    install("rival", "sft", RECIPE.format("[audit]"))
    with pytest.raises(InputError, match="packages refine-core and rival each have a method 'sft'"):
        job_of("sft")
    assert job_of("grpo").method == "grpo"


def test_a_checkout_needs_no_reinstall_but_a_broken_install_does(tmp_path, monkeypatch, on_path):  # noqa: F811
    table = '[project.entry-points."refine.methods"]\n'
    pulled = (ROOT / "pyproject.toml").read_text().replace(table, f'{table}new = "a:B"\n')
    (tmp_path / "pyproject.toml").write_text(pulled)
    monkeypatch.setattr(registry, "_ROOT", tmp_path)
    on_path(tmp_path)
    assert {"new", "sft"} <= {*registry.method_names()}
    on_path(tmp_path)
    (tmp_path / "pyproject.toml").unlink()
    monkeypatch.setattr(registry, "entry_points", lambda group: [])
    assert "--force-reinstall refine-core" in call("schema", code=2).stderr


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ("[]", "the last must be `audit`"),
        ("[audit, audit]", "a one-word name of its own"),
        ("[Stage('../a', print, ()), audit]", "a one-word name of its own"),
        ("[Stage('base', print, ()), audit]", "other than `base`"),
        ("[sft_stage('warm', job.sft, Rows(list)), audit]", "name its stage warm after"),
    ],
)
def test_a_recipe_that_could_not_resume_is_refused(install, stages, message):
    install("recipe", "mine", RECIPE.format(stages))
    with pytest.raises(InputError, match=message):
        stages_of(job_of("mine"))


def test_a_built_stage_brings_its_own_inputs_and_dry_run(install, tmp_path):
    install("recipe", "mine", RECIPE.format("[grpo_stage('rl', job.rl, data.train), audit]"))
    job = job_of("mine", data={"train": "builtin:arithmetic", "max_train": 16, "max_eval": 4})
    stage, _ = stages_of(job)
    assert isinstance(stage, Stage)
    assert stage.reads == ("data.train", "rl", "scorer")
    assert [*stage.inputs().hashes] == ["data.train", "data.eval", "rl.rewards"]
    (path := tmp_path / "job.yaml").write_text(job.model_dump_json())
    said = call("check", path, "--output", tmp_path / "run").stderr
    assert "rl: the longest prompt has" in said
    assert "rl: about" in said


def test_a_metric_cannot_take_a_built_in_name():
    with pytest.raises(TypeError, match="'accuracy' is built in"):

        class Own(AuditedJob):
            metrics = {"accuracy": MetricSpec("Mine")}  # noqa: RUF012


def mentions(source):
    """What a file says of methods: a paper's name anywhere, or a text that is a method's key."""
    methods = own_methods()
    keys = {*methods, *(name for own in methods.values() for name in own.job.metrics)}
    # The program's name, and keys of every stage's training log.
    keys -= {"refine", "loss", "reward"}
    texts = [x.value for x in ast.walk(ast.parse(source)) if isinstance(x, ast.Constant)]
    found = [x for x in texts if isinstance(x, str) and {x, f"{x}@K"} & keys]
    found += re.findall(r"(?i:refiner|crystal|hindsight)|ReFIne(?!'s authors)", source)
    return found + re.findall(r"refine_core\.methods(?!\.registry)\b\S*", source)


@pytest.mark.parametrize("package", ["audit", "cli", "runs"])
def test_the_layers_around_the_methods_name_none(package):
    paths = [*(ROOT / "refine_core" / package).rglob("*.py")]
    assert paths
    assert {p.name: found for p in paths if (found := mentions(p.read_text()))} == {}


@pytest.mark.parametrize(
    "source",
    [
        "a = job.method == 'grpo'",
        "a = figures['knowledge_gain']",
        "a = 'critic_fixed_rate'",
        "# As Crystal does.",
        "from refine_core.methods.plain import sft",
    ],
)
def test_a_mention_would_be_found(source):
    assert mentions(source)
