"""Encodings and preambles of config files, and errors for misspelt keys."""

from pathlib import Path

import pytest
from omegaconf import OmegaConf

EXPERIMENT_TEMPLATE = """\
# @package _global_
# Müller's study
defaults:
  - override /task: denoise
  - override /method: tv
level: {noise}
seed: {steps}
task:
  noise: ${{level}}
method:
  steps: {steps}
  weight: 0.5
  fixed: [steps, weight]
data:
  validation_slices: 1
"""


def write_experiment(text, **write_options):
    Path("../mine/experiment").mkdir(parents=True, exist_ok=True)
    Path("../mine/experiment/study.yaml").write_text(text, **{"encoding": "utf-8"} | write_options)
    return "--config-dir", "../mine", "experiment=study"  # a flag may stand between overrides


def test_crlf_byte_order_mark_and_exponents_give_same_identity(ddl, ct_directory):
    train = "train", f"data.path={ct_directory}"
    ddl(
        *train,
        "out=plain",
        *write_experiment(EXPERIMENT_TEMPLATE.format(noise="0.001", steps="10")),
    )
    saved = EXPERIMENT_TEMPLATE.format(noise="1e-3", steps="1e1")
    ddl(*train, "out=saved", *write_experiment(saved, encoding="utf-8-sig", newline="\r\n"))
    plain, saved = (OmegaConf.load(f"{run}/private/identity.json") for run in ("plain", "saved"))
    assert (saved.task.name, saved.task.noise, saved.method.steps) == ("denoise", 0.001, 10)
    assert OmegaConf.to_yaml(plain) == OmegaConf.to_yaml(saved)


@pytest.mark.parametrize(
    "preamble", ["# My first try\n", "---\n", "# @author Jane Doe\n\n" + "# long comment\n" * 50]
)
def test_package_directive_may_follow_comments(ddl, preamble):
    text = preamble + EXPERIMENT_TEMPLATE.format(noise=0.25, steps=7)
    result = ddl("train", *write_experiment(text), "--cfg", "job", "--resolve")
    config = OmegaConf.create(result.out)
    assert (config.task.name, config.task.noise, config.method.steps) == ("denoise", 0.25, 7)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("compare data={path:absent}", "absent"),
        ("train data=null", "'data=null' names no data config"),
        ("train =3", "has no key"),
        ("train ~seed", "has no seed"),
        ("train seed=1e99", "whole number"),
        ("train out=null", "out is empty"),
        ("train method.recipe=3", "method.recipe=3 must be a mapping"),
        ("train method.recipe=[1]", "method.recipe=[1] cannot be applied"),
        ("compare scoring=null", "scoring=null must be a mapping"),
        ("compare methods=[tv] settings.tv.fixed=3", "settings.tv.fixed=3 must be a list"),
    ],
)
def test_malformed_override_gives_one_line(ddl, arguments, cause):
    result = ddl(*arguments.split())
    assert (result.status, result.err.count("\n"), list(Path().iterdir())) == (2, 1, [])
    assert cause in result.err


def test_unknown_method_lists_each_name_once(ddl):
    names = ddl("compare", "methods=[qqqqqq]").err.partition("choose from ")[2].split(", ")
    assert names.count("fbp") == 1


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_rejects_non_utf8_config(ddl, encoding):
    result = ddl(
        "train", *write_experiment(EXPERIMENT_TEMPLATE.format(noise=1, steps=1), encoding=encoding)
    )
    assert (result.status, result.err.count("\n")) == (2, 1)
    assert "study.yaml is not UTF-8" in result.err


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("seed: 1", "first line `# @package _global_`"),
        ("# @package _global_\ntask: denoise", "- override /task: denoise"),
        ("# @package _global_\ndefalts: []", "did you mean defaults?"),
        ("# @package _global_\ndefaults:\n  - override /tsak: mri", "did you mean task?"),
    ],
)
def test_malformed_experiment_error_gives_advice(ddl, text, advice):
    result = ddl("train", *write_experiment(text))
    assert (result.status, result.err.count("\n")) == (2, 1)
    assert advice in result.err


@pytest.mark.parametrize("source", ["override", "addition", "file"])
@pytest.mark.parametrize(
    ("command", "key", "value", "suggestion"),
    [
        ("train", "sead", "1", "seed"),
        ("train", "task.scael", "3", "scale"),
        ("train", "data.pth", "scans", "path"),
        ("train", "method.atom", "3", "atoms"),
        ("train", "method.recipee", "{steps:3}", "recipe"),
        ("train", "method.recipe.learningrate", "1e-3", "learning_rate"),
        ("train", "trainer.max_step", "3", "max_steps"),
        ("train", "task.vary.scael", "[2,3]", "scale"),
        ("compare", "metods", "[tv]", "methods"),
        ("compare", "scoring.boarder", "2", "border"),
        ("compare", "settings.linaer.size", "3", "linear"),
        ("compare", "settings.linear.sise", "3", "size"),
        ("compare", "sweep.scael", "[2,3]", "scale"),
        ("compare", "sweep.train_subject", "[1,2]", "train_subjects"),
        ("compare", "sweep.tset.scale", "[2,3]", "test"),
        ("compare", "sweep.test.lesoin", "[0.1]", "lesion"),
    ],
)
def test_misspelt_key_suggests_nearest(ddl, source, command, key, value, suggestion):
    if source == "file":
        nested = OmegaConf.from_dotlist([f"{key}={value.replace(':', ': ')}"])
        arguments = write_experiment("# @package _global_\n" + OmegaConf.to_yaml(nested))
    else:
        arguments = ["+" * (source == "addition") + f"{key}={value}"]
    result = ddl(command, *["methods=[linear]"] * (command == "compare"), *arguments)
    assert (result.status, result.err.count("\n")) == (2, 1)
    assert f"did you mean {suggestion}?" in result.err
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("command", "suggestion"),
    [
        ("train experimnt=sr_vdsr", "experiment"),
        ("train method=tv +method.fixed=[wieght]", "weight"),
        ("infer bicubic a.png -o b.png --scael 2", "--scale"),
        ("infer tv a.png -o b.png method.wieght=1", "weight"),
        ("simulate sr a.png -o b.png task.scael=2", "scale"),
        ("archive pack scans -o a.ddla --max_error=2", "--max-error"),
    ],
)
def test_misspelt_group_or_flag_suggests_nearest(ddl, command, suggestion):
    assert f"did you mean {suggestion}?" in ddl(*command.split()).err
