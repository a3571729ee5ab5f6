import re
import textwrap
from dataclasses import replace

import pytest

from gradsan.detectors.inplace.codes import Code
from gradsan.model import catalogue
from gradsan.model.findings import Edit, Finding, Fix, Frame, Report, Site, TensorInfo
from gradsan.render import render, wants_colour
from gradsan.render.full import plain_text
from gradsan.render.text import WIDTH, cells


def at(file, text, **details):
    """The site of the first place where the file has the text."""
    with open(file, encoding="utf-8-sig") as source:
        before = source.read().partition(text)[0]
    start, end = before.split("\n"), (before + text).split("\n")
    return Site(file, len(start), len(start[-1]) + 1, len(end), len(end[-1]) + 1, **details)


def fault(**parts):
    return Finding(Code.OVERWRITTEN_OUTPUT, "`x` is overwritten", **parts)


def body(finding):
    """The lines between the first bar and the help."""
    return plain_text([finding]).partition("\nhelp: ")[0].splitlines()[3:]


def test_a_whole_report(project):
    source = """
        def forward(self, x):
            x = relu(self.conv(x))
            for conv in self.convs:
                x += conv(x)
    """
    model, train = project.write("model.py", source), project.write("train.py", "loss.backward()")
    finding = fault(
        saves=[at(model, "relu(self.conv(x))", function="Net.forward", label="relu saves its result")],
        writes=[at(model, "x += conv(x)", function="Net.forward", module="head", label="written here 3 times")],
        uses=[at(train, "loss.backward()", function="<module>")],
        tensor=TensorInfo("float32", (8, 16), "cuda:0"),
        notes={"why": "the gradient of relu is computed from its result"},
        fixes=[
            Fix("write it out of place", (Edit(model, 4, ("        x += conv(x)",), ("        x = x + conv(x)",)),))
        ],
        count=1200,
        ranks=[0, 1, 2, 3, 6, 7],
    )
    expected = """\
        error[overwritten-output]: `x` is overwritten
          --> model.py:4:9 in Net.forward (module `head`)
           |
         2 |     x = relu(self.conv(x))
           |         ------------------ 1. relu saves its result
         3 |     for conv in self.convs:
         4 |         x += conv(x)
           |         ^^^^^^^^^^^^ 2. written here 3 times
           |
          ::: train.py:1:1
         1 | loss.backward()
           | --------------- 3. needed here
           |
           = tensor: float32[8, 16] on cuda:0
           = why: the gradient of relu is computed from its result
           = seen: 1,200 times, on ranks 0-3, 6, 7
        help: write it out of place (`gradsan fix` checks and applies this)
         4 -         x += conv(x)
         4 +         x = x + conv(x)

        warning: something was not seen
        gradsan: 1 fault
    """
    report = Report([finding], "1 fault", ["something was not seen"])
    assert render(report, "full") == textwrap.dedent(expected)


def test_events_read_from_top_to_bottom(project):
    source = """
        def mask(x):
            x.zero_()
        act = ReLU(inplace=True)
        for batch in data:
            loss.backward()
            y = embed(x)
            mask(x)
    """
    file = project.write("m.py", source)
    parts = {"origins": "ReLU(inplace=True)", "saves": "embed(x)", "uses": "loss.backward()"}
    sites = {role: [at(file, text)] for role, text in parts.items()}
    for write in (at(file, "x.zero_()", function="mask"), at(file, "ReLU")):
        labels = re.findall(r"(\w+ up|\d\. \w+) here", plain_text([fault(writes=[write], **sites)]))
        assert [label for label in labels if label != "set up"] == ["1. saved", "2. written", "3. needed"]
        assert labels.index("set up") < labels.index("2. written")


def test_a_helper_that_writes_has_its_caller_named(project):
    file = project.write("m.py", "def scale(y): y *= 2\ny = x.exp()\nscale(y)")
    write = at(file, "y *= 2", function="scale", callers=(Frame(file, 3),))
    assert "= calls: written under m.py:3" in plain_text([fault(saves=[at(file, "x.exp()")], writes=[write])])
    assert "= calls" not in plain_text([fault(saves=[Site(file, 2)], aliases=[Site(file, 3)], writes=[write])])


def test_two_spans_on_one_line(project):
    file = project.write("m.py", "y = x.exp().add_(1)")
    assert body(fault(saves=[at(file, "x.exp()")], writes=[at(file, "x.exp().add_(1)")])) == [
        " 1 | y = x.exp().add_(1)",
        "   |     ------- 1. saved here",
        "   |     ^^^^^^^^^^^^^^^ 2. written here",
        "   |",
    ]


def test_a_span_over_many_lines(project):
    call = "x.add_(\n    a\n    + b\n    + c\n    + d\n)"
    file = project.write("m.py", call)
    assert body(fault(writes=[at(file, call)])) == [
        " 1 | x.add_(",
        "   | ^^^^^^^ written here",
        " 2 |     a",
        " 3 |     + b",
        " 4 |     + c",
        "...",
        "   |",
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_tabs_wide_characters_and_line_ends(project, encoding, newline):
    file = project.folder / "m.py"
    file.write_text("if a:\n\t重み = e\u0301; 出力 += 1\n", encoding=encoding, newline=newline)
    assert body(fault(writes=[at(str(file), "出力 += 1")]))[:2] == [
        " 2 |     重み = e\u0301; 出力 += 1",
        "   |               ^^^^^^^^^ written here",
    ]


@pytest.mark.parametrize("padding", ["a, ", "重み, "])
def test_a_very_long_line_is_cut_around_each_span(project, padding):
    file = project.write("m.py", f"f({padding * 2000}x.exp(), {padding * 2000}x.add_(1), {padding * 2000})")
    lines = body(fault(saves=[at(file, "x.exp()")], writes=[at(file, "x.add_(1)")]))
    assert max(map(cells, lines)) <= WIDTH
    for source, underline, text, sign in ((*lines[:2], "x.exp()", "-"), (*lines[2:4], "x.add_(1)", "^")):
        assert cells(source[: source.index(text)]) == underline.index(sign * len(text))


def test_a_fault_in_a_package_shows_its_lines_and_the_call(project):
    library = project.write("env/site-packages/vq/core.py", "y = x.exp()\ny += 1")
    main = project.write("main.py", "out = quantize(x)")
    call = vars(at(main, "quantize(x)"))
    save, write = (Site(**call | {"stack": (Site(**call), at(library, text))}) for text in ("x.exp()", "y += 1"))
    assert plain_text([fault(saves=[save], writes=[write])]).splitlines()[1:11] == [
        "  ::: main.py:1:7",
        "   |",
        " 1 | out = quantize(x)",
        "   |       ----------- calls into vq",
        "   |",
        "  --> env/site-packages/vq/core.py:2:1",
        " 1 | y = x.exp()",
        "   |     ------- 1. saved here",
        " 2 | y += 1",
        "   | ^^^^^^ 2. written here",
    ]


def test_many_sites_are_cut_and_the_rest_listed(project):
    file = project.write("m.py", "".join(f"x[{row}] = 0\n" for row in range(100)))
    text = plain_text([fault(writes=[at(file, f"x[{row}]") for row in range(100)])])
    assert len(text.splitlines()) < 20
    assert "also written at: m.py:5, m.py:6, " in text
    assert "and 88 more" in text


def test_without_source_the_logs_text_or_the_label_stands(project):
    changed = project.write("m.py", "something = else_now")
    finding = fault(saves=[Site(changed, 1, text="y = x.exp()")], writes=[Site("/gone/m.py", 7)], confidence="low")
    assert plain_text([finding]).splitlines()[3:9] == [
        " 1 | y = x.exp()",
        "   | ----------- 1. saved here",
        "   |",
        "  --> /gone/m.py:7",
        " 7 | 2. written here",
        "   |",
    ]
    assert "= confidence: low" in plain_text([finding])


@pytest.mark.parametrize("code", Code)
def test_without_sites_or_fixes_the_catalogue_advises(code):
    text = " ".join(plain_text([Finding(code, "message")]).split())
    assert text == f"error[{code}]: message help: {catalogue.entry(code).advice}"


def test_an_unsafe_fix_says_so_and_numbers_lines_as_they_will_be(project):
    file = project.write("m.py", "step()\nmiddle()\nbackward()")
    edits = (Edit(file, 1, ("step()",), ()), Edit(file, 3, ("backward()",), ("backward()", "step()")))
    finding = fault(writes=[at(file, "step()")], fixes=[Fix("move it", edits, unsafe="gradients change")])
    assert plain_text([finding]).splitlines()[-4:] == [
        "help: move it (`gradsan fix` measures this; `--pick 2` applies it)",
        " 1 - step()",
        " 3 + step()",
        "   = caution: gradients change",
    ]


def test_a_second_choice_is_shown_if_it_was_tested(project):
    file = project.write("m.py", "x += 1")
    copy, other, guess = (Fix(new, (Edit(file, 1, ("x += 1",), (new,)),)) for new in ("a", "b", "c"))
    fixes = [replace(copy, verdict="verified", evidence="equal"), replace(other, verdict="changes-training"), guess]
    assert plain_text([fault(writes=[at(file, "x += 1")], fixes=fixes)]).splitlines()[-7:] == [
        "help: a",
        " 1 - x += 1",
        " 1 + a",
        "   = verified: equal",
        "  or: b (changes training)",
        " 1 - x += 1",
        " 1 + b",
    ]


def test_an_edit_that_mends_two_faults_is_shown_once(project):
    file = project.write("m.py", "a.step()\nb.step()\nbackward()")
    fix = Fix("step last", (Edit(file, 3, ("backward()",), ("backward()", "step()")),), unsafe="it moves")
    fixes = {"a.step()": fix, "b.step()": fix, "backward()": replace(fix, unsafe="another reason")}
    text = plain_text([fault(writes=[at(file, line)], fixes=[each]) for line, each in fixes.items()])
    assert [text.count(part) for part in ("+ step()", "it moves", "another reason")] == [1, 1, 1]
    assert text.count("help: step last (the edit shown above for m.py:1)") == 2


def test_of_many_events_the_cause_and_the_last_are_kept(project):
    file = project.write("m.py", "".join(f"step_{number}()\n" for number in range(10)))
    events = [at(file, f"step_{number}()", label=f"event {number}") for number in range(10)]
    text = plain_text([fault(events=events, causes=[events[7]])])
    assert re.findall(r"([-^])+ \d\. event (\d)", text) == [*zip("----^-", "012379", strict=True)]
    assert "= also at: m.py:5, m.py:6, m.py:7, m.py:9" in text


@pytest.mark.parametrize("output_format", ["full", "concise", "github", "json", "sarif"])
def test_control_characters_stay_text(project, output_format):
    odd = "\x1b[2J\x07\x9b\u202e\r"
    frame = Frame(f"m{odd}.py", 1, function=odd, text=f"x = '{odd}'")
    fix = Fix(odd, (Edit(frame.file, 1, (odd,), (odd * 2,)),), unsafe=odd)
    finding = Finding(Code.DATA_WRITE, odd, [Site(**vars(frame), label=odd, module=odd)], notes={odd: odd}, fixes=[fix])
    assert render(Report([finding], odd, [odd]), output_format).replace("\n", "").isprintable()


def test_colour_only_on_a_terminal_and_never_with_no_color(monkeypatch):
    class Stream:
        def __init__(self, terminal):
            self.isatty = lambda: terminal

    monkeypatch.setenv("TERM", "xterm")
    assert (wants_colour(Stream(True)), wants_colour(Stream(False))) == (True, False)
    assert render(Report([fault()]), "full", colour=True).startswith("\x1b[1;31merror[overwritten-output]\x1b[0m")
    monkeypatch.setenv("NO_COLOR", "1")
    assert not wants_colour(Stream(True))


@pytest.mark.parametrize(("observed", "is_applied"), [({}, True), ({"ends_the_run": True}, False)])
def test_fix_is_promised_only_where_it_can_compare(project, observed, is_applied):
    main = project.write("main.py", "x += 1")
    fix = Fix("write it out of place", (Edit(main, 1, ("x += 1",), ("x = x + 1",)),))
    text = plain_text([fault(writes=[at(main, "x += 1")], fixes=[fix], observed=observed)])
    assert ("checks and applies" in text, "--pick 2" in text) == (is_applied, not is_applied)


@pytest.mark.parametrize("code", ["freed-graph", "transform-write"])
def test_no_measurement_is_promised_where_the_original_stops(project, code):
    main = project.write("main.py", "x += 1")
    fix = Fix("edit it", (Edit(main, 1, ("x += 1",), ("x = x + 1",)),), unsafe="it changes training")
    assert "(`gradsan fix` tries this;" in plain_text([Finding(code, "", [at(main, "x += 1")], fixes=[fix])])
