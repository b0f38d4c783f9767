"""Runs a command in the test's own process, for tests in which the process is not the point."""

from subprocess import CompletedProcess

from click.testing import CliRunner

from orchestrator.cli import main


def command(*arguments, env=None, input=None):
    arguments = list(map(str, arguments))
    done = CliRunner().invoke(
        main, arguments, input, env, catch_exceptions=False, prog_name="orchestrator"
    )
    return CompletedProcess(arguments, done.exit_code, done.stdout, done.stderr)
