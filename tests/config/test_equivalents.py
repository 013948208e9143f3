"""Third-party hyperparameter names: their errors, their flags and their page in the manual."""

import re
from pathlib import Path

import pytest
from probes import TargetTrackingEnv

import mosopi_jax as mosopi
from mosopi_jax.cli import main, train
from mosopi_jax.cli.parser import CommandParser
from mosopi_jax.config.equivalents import EQUIVALENTS, convert_flags_to_paths
from mosopi_jax.config.overrides import iterate_fields
from mosopi_jax.part import number

MOPPO = mosopi.presets.moppo(TargetTrackingEnv())
PAGE = Path(__file__).parents[2] / "docs" / "hyperparameters.md"
THIRD_PARTY_NAMES = [
    (name, equivalent)
    for equivalent in EQUIVALENTS
    for name in dict.fromkeys(equivalent.third_party_names)
    if name not in equivalent.paths
]


def list_valid_flags(requires):
    """Return the flags of `mosopi train moppo` after the component flags in `requires`."""
    parser = CommandParser(add_help=False)
    train.add_arguments(parser)
    algo = mosopi.configure(MOPPO, parser.parse_command_line(requires.split()).overrides)
    field_flags = ("--" + path.replace("_", "-") for path, _, _ in iterate_fields(algo))
    return {*parser.list_flags(), *field_flags}


def format_table_row(equivalent):
    name_cells = [
        ", ".join(f"`{name}`" for name in names.split())
        for names in (equivalent.sb3, equivalent.brax, equivalent.cleanrl, equivalent.flags)
    ]
    requirement = f"Needs `{equivalent.requires}`. " if equivalent.requires else ""
    cells = [*name_cells[:3], name_cells[3] or "none", (requirement + equivalent.note).strip()]
    return f"| {' | '.join(cells)} |"


def test_every_flag_exists_with_its_required_components():
    requirements = {equivalent.requires for equivalent in EQUIVALENTS}
    valid_flags = {requires: list_valid_flags(requires) for requires in requirements}
    all_valid_flags = set().union(*valid_flags.values())
    for equivalent in EQUIVALENTS:
        assert set(equivalent.flags.split()) <= valid_flags[equivalent.requires]
        assert set(re.findall(r"--[\w.-]+", equivalent.note)) <= all_valid_flags


def test_third_party_names_do_not_shadow_flags():
    third_party_flags = {"--" + name.replace("_", "-") for name, _ in THIRD_PARTY_NAMES}
    assert not third_party_flags & list_valid_flags("")


def test_manual_table_matches_equivalents():
    _header, *rows = re.findall(r"(?m)^\| .*", PAGE.read_text())
    assert rows == list(map(format_table_row, EQUIVALENTS))


def test_third_party_flag_exits_with_one_line_naming_equivalent(capsys):
    for name, equivalent in THIRD_PARTY_NAMES:
        for flag in (f"--{name}", f"--{name.upper().replace('_', '-')}"):
            assert main(["train", "moppo", "--env", "Hopper-v5", flag, "1"]) == 2
            [line] = capsys.readouterr().err.splitlines()
            expected_texts = equivalent.flags.split() or ["no equivalent"]
            assert all(text in line for text in (flag, equivalent.requires, *expected_texts))


def test_configure_rejects_third_party_name_with_equivalent_paths():
    for name, equivalent in THIRD_PARTY_NAMES:
        with pytest.raises(mosopi.InputError) as raised:
            mosopi.configure(MOPPO, {name: 1})
        [line] = str(raised.value).splitlines()
        expected_texts = equivalent.paths or ["no equivalent"]
        requirement = convert_flags_to_paths(equivalent.requires)
        assert all(text in line for text in (name, requirement, *expected_texts))


@pytest.mark.parametrize(
    ("flag", "advice"),
    [
        ("--lr", "use --greedy.learning-rate and --evaluation.learning-rate"),
        ("--gae-lambda", "use --evaluation.estimator.lam (needs --evaluation.estimator td_lambda"),
        ("--ent-coef", "use --temperature.initial"),
        ("--tau", "use --evaluation.target-rate"),
        ("--buffer-size", "use --source.capacity (needs --source replay)"),
        ("--vf-coef", "it has no equivalent"),
    ],
)
def test_common_flag_gets_expected_advice(flag, advice, capsys):
    assert main(["train", "moppo", "--env", "Hopper-v5", f"{flag}=1"]) == 2
    assert advice in capsys.readouterr().err


class CustomTemperature(mosopi.Temperature):
    tau: float = number(0.5, "A field with a third-party name.")


def test_custom_field_takes_precedence_over_third_party_name():
    algo = mosopi.configure(MOPPO, {"temperature": CustomTemperature, "temperature.tau": 0.1})
    assert algo.temperature.tau == 0.1
    with pytest.raises(mosopi.InputError, match=r"did you mean 'temperature\.tau'"):
        mosopi.configure(algo, {"tau": 0.2})
