"""Tab completion: the `completion` command prints a shell's script, and that script calls `suggest`.

A script passes `tpu-discovery __complete` the line up to the cursor. The answer has a word on each line,
perhaps followed by a space and its meaning, or it is the single line `:files`. The words come from the
real parser, so a saved script stays right when the program or its plugins change.
"""

from __future__ import annotations

import argparse
import itertools
import re
import shlex
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from ..._client import Client
from ..._errors import DiscoveryError
from ..._http.options import ALLOWABLE_STATUSES, EVENT_TYPES, GROUPINGS
from ..._rules import terminal
from ..._rules.names import is_name
from .. import flags, help_text

_Build = Callable[[str], tuple[argparse.ArgumentParser, flags.Subparsers]]
_Words = dict[str, str]  # each word, with its meaning

_FILES = ":files"
_TIMEOUT = 0.5  # somebody is waiting at the keyboard
_CURSOR = "\0"  # marks the cursor, since no argument can contain it
# These flags take a comma list or a label too, so their parsers have no choices.
_OPEN_CHOICES = {"allow": ALLOWABLE_STATUSES, "event_types": EVENT_TYPES, "by": (*GROUPINGS, "label=")}

_BASH = r"""_tpu_discovery() {
    local word rest
    COMPREPLY=()
    while read -r word rest; do
        if [[ $word == :files ]]; then
            compopt -o default 2>/dev/null
        elif [[ $word == -*=* && $COMP_WORDBREAKS == *=* ]]; then
            COMPREPLY+=("${word#*=}")
        else
            COMPREPLY+=("$word")
        fi
    done < <(tpu-discovery __complete "${COMP_LINE:0:COMP_POINT}" 2>/dev/null)
}
complete -F _tpu_discovery tpu-discovery
"""
_ZSH = r"""#compdef tpu-discovery
_tpu_discovery() {
    local word rest
    local -a found
    while read -r word rest; do
        if [[ $word == :files ]]; then
            compset -P '--*='
            _files
            return
        fi
        found+=("$word${rest:+:$rest}")
    done < <(tpu-discovery __complete "${words[1,CURRENT-1]} $PREFIX" 2>/dev/null)
    _describe tpu-discovery found
}
if [[ $zsh_eval_context[-1] == loadautofunc ]]; then
    _tpu_discovery "$@"
else
    compdef _tpu_discovery tpu-discovery
fi
"""
_FISH = r"""function __tpu_discovery
    set -l line (commandline --current-process --cut-at-cursor | string collect)
    set -l found (tpu-discovery __complete "$line" 2>/dev/null)
    if test "$found" = :files
        set -l token (commandline --current-token --cut-at-cursor)
        set -l flag (string match --regex -- '^--.*?=' "$token")
        string join \n -- "$flag"(__fish_complete_path (string replace --regex -- '^--.*?=' '' "$token"))
    else
        string replace -- ' ' \t $found
    end
end
complete --command tpu-discovery --no-files --arguments '(__tpu_discovery)'
"""
_SCRIPTS = {"bash": _BASH, "zsh": _ZSH, "fish": _FISH}


def add_command(subparsers: flags.Subparsers) -> None:
    parser = subparsers.add_parser(
        "completion",
        help="print a shell's script for Tab completion",
        description="Print a script with which Tab completes commands, flags, choices and TPU names.",
    )
    parser.add_argument("shell", choices=tuple(_SCRIPTS), help="the shell to print a script for")
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> int:
    terminal.show(_SCRIPTS[args.shell].splitlines())
    return 0


@dataclass(frozen=True)
class _Typed:
    """The finished words after the command."""

    values: dict[str, str]  # of the flags, by destination
    positionals: list[str]
    awaiting: argparse.Action | None  # a last flag that has no value yet


def suggest(line: str, build: _Build, built_in: Collection[str]) -> list[str]:
    """Return what may come at the end of a line. Only the `built_in` commands get names from the service."""
    try:
        words = _split(line)
        found = _candidates(words[1:-1], words[-1], build, built_in) if len(words) > 1 else {}
    except DiscoveryError:  # no such command, or no service
        return []
    if _FILES in found:
        return [_FILES]
    plain = (word for word in found if re.fullmatch(r"[\w.,=+%/-][\w.,=+%/~-]*", word))  # needs no quotes
    return [f"{word} {found[word]}".rstrip() for word in plain if word.startswith(words[-1])]


def _split(line: str) -> list[str]:
    """Return the words from the program's name on. The last is unfinished: perhaps empty, or in quotes."""
    for closing in ("", "'", '"'):
        try:
            words = [word.replace(_CURSOR, "") for word in shlex.split(line + _CURSOR + closing)]
        except ValueError:
            continue
        return list(itertools.dropwhile(re.compile(r"\w+=").match, words))
    return []


def _candidates(before: Sequence[str], word: str, build: _Build, built_in: Collection[str]) -> _Words:
    if not before:
        return (
            _flags(build("--version")[0]) if word.startswith("-") else help_text.summaries(build("--help")[0])
        )
    command, *arguments = before
    parser = build(command)[1].choices.get(command)
    if parser is None:
        return {}
    if "--" in arguments:
        return {_FILES: ""}
    typed = _read(parser, arguments)
    if typed.awaiting:
        return _values(typed.awaiting)
    if word.startswith("-"):
        return _flag_with_value(parser, word) if "=" in word else _flags(parser)
    return _positional(parser, command if command in built_in else None, typed, word)


def _read(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> _Typed:
    values: dict[str, str] = {}
    positionals: list[str] = []
    words = iter(arguments)
    for word in words:
        flag, equals, joined = word.partition("=")
        action = parser._option_string_actions.get(flag)
        if action is None:
            positionals += [] if word.startswith("-") else [word]
        elif (value := joined if equals or action.nargs == 0 else next(words, None)) is None:
            return _Typed(values, positionals, action)
        else:
            values[action.dest] = value
    return _Typed(values, positionals, None)


def _flags(parser: argparse.ArgumentParser) -> _Words:
    actions = parser._option_string_actions.items()
    return {flag: action.help or "" for flag, action in actions if action.help != argparse.SUPPRESS}


def _flag_with_value(parser: argparse.ArgumentParser, word: str) -> _Words:
    flag = word.partition("=")[0]
    action = parser._option_string_actions.get(flag)
    values = _values(action) if action else {}
    return values if _FILES in values else {f"{flag}={value}": "" for value in values}


def _values(action: argparse.Action) -> _Words:
    if action.metavar in ("FILE", "DIR"):
        return {_FILES: ""}
    choices = action.choices or _OPEN_CHOICES.get(action.dest)
    return dict.fromkeys(map(str, choices or ()), "")


def _positional(parser: argparse.ArgumentParser, command: str | None, typed: _Typed, word: str) -> _Words:
    actions = [action for action in parser._actions if not action.option_strings]
    left = actions[len(typed.positionals) :] or [each for each in actions[-1:] if each.nargs in ("*", "+")]
    if not left:
        return _flags(parser)
    if command is None or left[0].dest != "name":
        return _values(left[0])
    earlier, comma, _ = word.rpartition(",")
    taken = {*",".join(typed.positionals).split(","), *earlier.split(",")}
    names = _names(command, typed.values).items()
    return {earlier + comma + name: status for name, status in names if is_name(name) and name not in taken}


def _names(command: str, values: dict[str, str]) -> _Words:
    url, ca_file = values.get("url"), values.get("ca_file")
    with Client(url, timeout=_TIMEOUT, use_proxy="use_proxy" in values, ca_file=ca_file) as client:
        if command == "node-pools":
            return {pool["name"]: "" for pool in client.node_pools(cluster=values.get("cluster"))}
        zone, project, namespace, source = map(values.get, ("zone", "project", "namespace", "source"))
        tpus = client.list(zone=zone, project=project, namespace=namespace, source=source)
    return {tpu["name"]: tpu["status"] for tpu in tpus}
