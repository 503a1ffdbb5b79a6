"""When do the state files match? In the patterns, + is a whole set and . is not."""

import pytest

from ckptwrap.drivers.hooks.rounds import Rounds


def verdicts(rounds, events):
    marks = ""
    for event in events.split():
        if event == "quiet":
            rounds.confirm_over()
        elif event == "lost":
            rounds.lost_events()
        elif ">" in event:
            rounds.renamed(*event.split(">"), 0.0)
        elif event.startswith("-"):
            rounds.removed(event[1:])
        else:
            rounds.wrote(event, 0.0)
        marks += "+" if rounds.is_whole else "."
    return marks


@pytest.mark.parametrize(
    ("patterns", "events", "expected"),
    [
        ("a", "a a", "++"),
        ("a b", "a b a b", ".+.+"),
        ("a b", "a b b a", ".+.+"),
        ("a b", "a a b a a b", "..+..+"),
        ("*", "a b a b", "...+"),
        ("*", "a a", ".+"),
        ("*", "grid a b a b a b a b a b", "........+.+"),
        ("*", "a b -a -b a b -a a -b b", ".....+...+"),
        ("*", "a.tmp a.tmp>a a.tmp a.tmp>a", "...+"),
        ("*", "a a>a.old a a>a.old a", "..+.+"),
        ("*", "a b a>a.1 a b>b.1 b a.1>a.2 a>a.1 a b.1>b.2 b>b.1 b", ".....++....+"),
        ("*", "r0 r1 r2 r0 r1 r2 r2 r0 r1", ".....+..+"),
        ("*", "s10 s20 s30 s40 s50", "...++"),
        ("*", "s1 s2 -s1 s3 -s2", "...++"),
        ("*", "x10 v10 x20 v20 x30 v30 x40 v40 x50 v50", ".......+.+"),
        ("*", "s10 z s20 z s30 z s40 z s50 z", ".....+.+.+"),
        ("*", "x1 v1 quiet x2 v2", "....+"),
        ("*", "a quiet b a b", "....+"),
        ("*", "r0 quiet r1 r0 r1", "..+.+"),
        ("a b", "a b lost b a b", ".+.+.+"),
        ("a b", "a b lost a b a", ".+..+."),
    ],
)
def test_sets(patterns, events, expected):
    assert verdicts(Rounds(patterns.split(), [], {}), events) == expected


def test_what_was_learned_serves_the_next_launch():
    first = Rounds(["*"], [], {})
    verdicts(first, "grid a b a b a b a b")
    assert verdicts(Rounds(["*"], ["grid", "a", "b"], first.learned()), "a b a b") == ".+.+"


def test_a_starting_state_does_not_show_that_the_set_is_known():
    assert verdicts(Rounds(["*"], ["a"], {}), "a b a b") == "...+"
