import json

from PIL import Image


def test_safety_monitor_as_text(cli):
    rows = [line.split() for line in cli("automaton", "--safety", "G !a").out.splitlines()]
    assert rows[-3:] == [
        ["0", "safe", "0", "!a"],
        ["0", "safe", "1", "a"],
        ["1", "violated", "for", "good", "1", "true"],
    ]
    assert "can never be satisfied" in cli("automaton", "--safety", "X a & X !a").err


def test_safety_monitor_checks_a_trace(cli):
    command = ["automaton", "--safety", "G (a -> X b)", "--trace"]
    assert "safe so far" in cli(*command, "; a").out
    assert "violates the formula at step 3" in cli(*command, "; a; ; b").out

    shown = json.loads(cli(*command, "; a", "--json").out)
    assert (shown["safety"], shown["accepted"], shown["visited"]) == (True, True, [0, 0, 1])
    assert shown["accepting"] == [True, True, False]


def test_safety_monitor_as_a_picture(cli):
    cli("automaton", "--safety", "G !a", "--picture", "monitor.png")
    with Image.open("monitor.png") as picture:
        colours = {colour for _, colour in picture.getcolors(10**6)}
    assert {(0xBF, 0xE3, 0xC6, 255), (0xF3, 0xC9, 0xC9, 255)} <= colours


def test_a_formula_that_is_not_safety_exits_2(cli):
    assert "`F goal` promises" in cli("automaton", "--safety", "F goal", status=2).err
