"""The commands' page, from what `--help` prints."""

from collections import Counter

import click

from orchestrator.cli import main

SHARED_BY = 3  # commands, from which a flag is described once for them all


def commands(group=main, path=""):
    context = click.Context(group)
    for name in group.list_commands(context):
        if not (command := group.get_command(context, name)).hidden:
            is_group = isinstance(command, click.Group)
            if not is_group or command.subcommand_metavar != "COMMAND [ARGS]...":
                yield path + name, command
            if is_group:
                yield from commands(command, f"{path}{name} ")


def flags(command):
    options = [each for each in command.params if isinstance(each, click.Option)]
    return [row for each in options if (row := each.get_help_record(click.Context(command)))]


def described(rows):
    for flag, words in rows:
        yield f"- `{flag}`: {words.partition('  [')[0]}" + " Required." * ("required]" in words)


def name_of(row):
    return row[0].split()[0].rstrip(",")


def lines():
    uses = Counter(row for _, command in commands() for row in flags(command))
    first = {name_of(row): row for row, times in uses.items() if times >= SHARED_BY}
    yield from ("### Shared flags\n", *described(first.values()), "")
    for name, command in commands():
        usage = command.collect_usage_pieces(click.Context(command))[1:]
        words = " ".join(command.help.partition("\b")[0].split())
        yield f"### `{' '.join([name, *usage])}`\n\n{words}\n"
        rows = flags(command)
        known = [row for row in rows if first.get(name_of(row)) == row]
        yield from described(row for row in rows if row not in known)
        if known:
            yield f"- `{' '.join(map(name_of, known))}`"
        first = {name_of(row): row for row in rows} | first
        yield from [""] * bool(rows)
