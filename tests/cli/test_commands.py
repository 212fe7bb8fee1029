"""The command line's parameters, beside the library's."""

import inspect

import pytest
import typer.main
from typer.testing import CliRunner

import gpuiris
from gpuiris.cli.app import app
from gpuiris.core.errors import InputError

COMMANDS = typer.main.get_command(app).commands


def complaint(*arguments):
    result = CliRunner().invoke(app, arguments, env={"COLUMNS": "200"})
    assert result.exit_code
    return result.output or str(result.exception)


@pytest.mark.parametrize("name", COMMANDS)
def test_no_option_drops_a_repeated_value(name):
    for option in COMMANDS[name].params:
        if option.param_type_name == "option" and not option.multiple:
            if option.secondary_opts:
                assert "given 2 times" in complaint(name, *option.opts, *option.secondary_opts)
            elif not option.is_flag:
                assert "given 2 times" in complaint(name, option.opts[0], "1", option.opts[-1], "2")


@pytest.mark.parametrize(
    "arguments",
    [
        ("index", "g", "--method", "bloom", "--set", "height=6", "--set", "height=8"),
        ("run", "job.toml", "--var", "night=1", "--var", "night=2"),
        ("evaluate", "a.npz", "-o", "out", "--sweep", "height=6", "--sweep", "height=8"),
        ("evaluate", "a.npz", "-o", "out", "--method", "bloom:height=6,height=8"),
    ],
)
def test_a_name_that_is_assigned_twice_is_refused(arguments, here):
    assert "is given more than once" in complaint(*arguments)


@pytest.mark.parametrize("name", sorted(set(COMMANDS) - {"run", "doctor"}))
def test_each_function_shows_its_keywords_and_names_a_wrong_one(name):
    function = getattr(gpuiris, name)
    only_for_printing = {"as_json", "thesis"}
    options = {option.name for option in COMMANDS[name].params} - only_for_printing - {"items"}
    assert options <= set(inspect.signature(function).parameters)
    with pytest.raises(InputError, match="has no keyword 'treshold'"):
        function(treshold=0.3)
