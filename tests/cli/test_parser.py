"""The parser's use of argparse, and the imports of `mosopi --help`."""

import subprocess
import sys

from mosopi_jax.cli.parser import CommandParser


def test_list_flags_includes_long_flags_of_parser_and_groups():
    """The contract with argparse's private `_option_string_actions`."""
    parser = CommandParser()
    parser.add_argument("directory")
    parser.add_argument("-s", "--seed")
    parser.add_argument_group("hardware").add_argument("--memory-gb")
    assert parser.list_flags() == ["--help", "--seed", "--memory-gb"]


def test_help_and_third_party_flag_do_not_import_jax():
    code = (
        "import sys; from mosopi_jax.cli import main;"
        "assert (main(['--help']), main(['train', '--lr=1'])) == (0, 2);"
        "sys.exit('jax' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
