"""The commands of a shell script, with their words as the job would see them.

tree-sitter finds the commands. Bash expands their words, in a rehearsal that has only the script's
assignments and changes of folder, so that none of its programs is run.
"""

import os
import re
import subprocess
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from ckptwrap.messages import Refusal

# These stand for values that only the job can know.
UNKNOWN = "CKPTWRAP_UNKNOWN"
VARYING = "CKPTWRAP_VARYING"  # it differs from one start of the job to the next
VARIES = re.compile(
    r"(\$\(|`)\s*(date|mktemp|hostname|uuidgen|shuf|ls +-\w*t)\b|\$\$|/dev/u?random"
    r"|\b(S?RANDOM|BASHPID|EPOCHSECONDS)\b"
)
_LOOKS_AT_PROGRESS = re.compile(r"\s-[efs]\s|SLURM_RESTART_COUNT")
_RUNS = re.compile(r"\$\((?!\()|`|[<>]\(")
_ONLY_PRINTS = re.compile(r"(\$\(|`) *(pwd|printf|echo|basename|dirname)\b[^;&|<>()`\n]*(\)|`)")
_ASSIGNMENTS = ("variable_assignment", "declaration_command", "unset_command")
_MOST_SECONDS = 30
# With these, a folder that the job has yet to make can be entered too.
_PRELUDE = """
cd() {
    [ $# = 0 ] && set -- "$HOME"
    set -- "${@: -1}" "$PWD"
    case $1 in /*) PWD=$1 ;; -) PWD=$OLDPWD ;; *) PWD=$PWD/$1 ;; esac
    builtin cd "$PWD" 2>/dev/null
    OLDPWD=$2
}
pushd() { _pushed=("$PWD" "${_pushed[@]}"); cd "$@"; }
popd() { cd "${_pushed[0]}"; _pushed=("${_pushed[@]:1}"); }
"""


class Word(NamedTuple):
    value: str
    start: int | None  # in the script's bytes; None inside a variable that holds several words


class Redirect(NamedTuple):
    stream: str  # "0", "1", "2", ...
    operator: Node
    target: str
    text: str  # the target, as it is written

    @property
    def overwrites(self) -> bool:
        is_stream = self.operator.type == ">&" and re.fullmatch(r"\d+-?|-", self.target)
        is_file = not is_stream and not self.target.startswith("/dev/")
        return is_file and self.operator.type in (">", ">|", "&>", ">&")


@dataclass(eq=False)
class Command:
    node: Node
    words: list[Word] = field(default_factory=list)
    redirects: list[Redirect] = field(default_factory=list)
    folder: str = ""
    search_path: str = ""

    @property
    def argv(self) -> list[str]:
        return [word.value for word in self.words]

    @property
    def name(self) -> str:
        return os.path.basename(self.words[0].value) if self.words else ":"

    @property
    def statement(self) -> Node:
        """The command with its redirections."""
        parent = self.node.parent
        return parent if parent and parent.type == "redirected_statement" else self.node

    @property
    def line(self) -> int:
        return self.node.start_point.row + 1

    def path(self, name: str) -> str:
        return os.path.normpath(os.path.join(self.folder, name))

    def refusal(self, problem: str) -> Refusal:
        first_line = text_of(self.statement).partition("\n")[0].rstrip("\\ ")
        return Refusal(f"line {self.line}, `{first_line[:100]}`, {problem}")


def text_of(node: Node) -> str:
    return os.fsdecode(node.text or b"")


def ancestors(node: Node) -> Iterator[Node]:
    while node.parent:
        yield (node := node.parent)


def conditions(node: Node) -> list[str]:
    """The tests on which it depends whether the node is run."""
    found = []
    for outer in ancestors(node):
        if outer.type in ("if_statement", "case_statement", "while_statement", "list"):
            test = outer.named_children[0]
            found += [text_of(test)] if test.end_byte <= node.start_byte else []
    return found


def descendants(node: Node) -> Iterator[Node]:
    pending = [node]
    while pending:
        yield (node := pending.pop())
        pending += reversed(node.children)


def parse(script: bytes) -> Node:
    root = Parser(Language(tree_sitter_bash.language())).parse(script).root_node
    for node in descendants(root):
        if node.is_error or node.is_missing:
            raise Refusal(
                f"line {node.start_point.row + 1} cannot be read as shell. Check it with bash -n, "
                "or write it more plainly"
            )
    return root


def commands(root: Node, folder: str, environment: Mapping[str, str]) -> list[Command]:
    """In the order of the text, for a script that starts in `folder`."""
    rehearsal = [f"{name}={UNKNOWN}" for name in _unset_names(root, environment)]
    redirects = _redirects_by_owner(root)
    planned = []
    for node in descendants(root):
        if node.type in _ASSIGNMENTS and _stands_alone(node):
            rehearsal.append(_assignment(node))
        elif node.type == "command" or node in redirects:
            own = redirects.get(node, [])
            words, targets = _word_nodes(node, own), [_destinations(each)[0] for each in own]
            groups = ['"$PWD" "$PATH"', *map(_inert, (*words, *targets))]
            rehearsal += [f"printf '%s\\0' '' {group}; printf '\\1'" for group in groups]
            planned.append((Command(node), words, own))
            if words and text_of(words[0]) in ("cd", "pushd", "popd") and _stands_alone(node):
                rehearsal.append(" ".join(map(_inert, words)))

    expansions = iter(_rehearse(rehearsal, folder, environment))
    for command, words, own in planned:
        command.folder, command.search_path = next(expansions)
        for node in words:
            for index, value in enumerate(next(expansions)):
                command.words.append(Word(value, None if index else node.start_byte))
        command.redirects = [_redirect(each, " ".join(next(expansions))) for each in own]
    return [command for command, _, _ in planned]


def _rehearse(lines: list[str], folder: str, environment: Mapping[str, str]) -> list[list[str]]:
    quiet = {k: v for k, v in environment.items() if not k.startswith(("BASH", "SHELLOPTS"))}
    try:
        result = subprocess.run(
            ["bash", "-s"],
            input=os.fsencode(_PRELUDE + "\n".join(lines) + "\nprintf end"),
            cwd=folder,
            env=quiet | {"PWD": folder},
            capture_output=True,
            timeout=_MOST_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise Refusal(f"its words take over {_MOST_SECONDS} s to expand. Simplify it") from None
    *groups, last = os.fsdecode(result.stdout).split("\1")
    if last != "end" or len(groups) != sum(line.endswith("printf '\\1'") for line in lines):
        error = re.sub(r"bash: line \d+: ", "", os.fsdecode(result.stderr).strip())
        raise Refusal(f"the shell cannot expand its variables ({error}). Correct that")
    return [group.split("\0")[1:-1] for group in groups]


def _unset_names(root: Node, environment: Mapping[str, str]) -> set[str]:
    """Variables that a module, a loop or a sourced file may set."""
    text = text_of(root)
    names = set(re.findall(r"\$\{?([A-Za-z_]\w*)", text)) - {"PWD", "OLDPWD", "UID", "IFS"}
    return names - environment.keys() - set(re.findall(r"\$\{(\w+):?[-=+]", text))


def _stands_alone(node: Node) -> bool:
    """Whether what it sets lasts beyond itself."""
    inner = ("command", "declaration_command", "subshell", "command_substitution")
    return not any(outer.type in inner for outer in ancestors(node))


def _assignment(node: Node) -> str:
    tests = [test for test in conditions(node) if re.match(r"\[|test |\(\(|\"?\$", test)]
    if not tests and (text := _inert(node)) != UNKNOWN:
        return text
    value = VARYING if any(map(_LOOKS_AT_PROGRESS.search, tests)) else UNKNOWN
    assigned = (each for each in descendants(node) if each.type == "variable_assignment")
    return " ".join(f"{text_of(each.children[0])}={value}" for each in assigned)


def _inert(node: Node) -> str:
    """The node's text, with a stand-in for whatever would run a program."""
    if node.type == "raw_string":
        return text_of(node)
    text = _with_stand_ins(node)
    return UNKNOWN if _RUNS.search(_ONLY_PRINTS.sub("", text)) else text


def _with_stand_ins(node: Node) -> str:
    text = text_of(node)
    if node.type in ("command_substitution", "process_substitution"):
        if VARIES.search(text):
            return VARYING
        return text if _ONLY_PRINTS.fullmatch(text) else UNKNOWN
    if node.type.endswith("expansion") and VARIES.search(text):
        return VARYING
    source, parts, done = node.text or b"", [], 0
    for child in node.children:
        parts.append(os.fsdecode(source[done : child.start_byte - node.start_byte]))
        parts.append(_with_stand_ins(child))
        done = child.end_byte - node.start_byte
    return "".join([*parts, os.fsdecode(source[done:])])


def _redirects_by_owner(root: Node) -> dict[Node, list[Node]]:
    owners: dict[Node, list[Node]] = {}
    for node in descendants(root):
        if node.type == "file_redirect" and _destinations(node):
            owner = next(each for each in ancestors(node) if each.type != "heredoc_redirect")
            if owner.type == "redirected_statement":
                owner = owner.child_by_field_name("body") or owner
            # The grammar gives the redirections of `a && b > file` to the pair.
            while owner.type in ("list", "pipeline", "negated_command"):
                owner = owner.named_children[-1]
            owners.setdefault(owner, []).append(node)
    return owners


def _destinations(redirect: Node) -> list[Node]:
    return redirect.children_by_field_name("destination")


def _word_nodes(node: Node, redirects: list[Node]) -> list[Node]:
    if node.type != "command":
        return []
    words = [*node.children_by_field_name("name"), *node.children_by_field_name("argument")]
    return words + [word for each in redirects for word in _destinations(each)[1:]]


def _redirect(node: Node, target: str) -> Redirect:
    operator = next(child for child in node.children if not child.is_named)
    descriptor = node.child_by_field_name("descriptor")
    stream = text_of(descriptor) if descriptor else "0" if "<" in operator.type else "1"
    return Redirect(stream, operator, target, text_of(_destinations(node)[0]))
