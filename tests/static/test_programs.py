"""Whole programs, judged by running them on PyTorch and then by reading them."""


def marked(program):
    return {number for number, line in enumerate(program.split("\n"), 1) if line.endswith("# <- write")}


def test_check_names_the_write_or_says_nothing(project, reading, faulty, request):
    project.write("main.py", faulty)
    writes = {write["line"] for finding in reading.check() for write in finding["writes"]}
    assert writes == (set() if "(unsure)" in request.node.name else marked(faulty))


def test_explain_suspects_the_write_first(project, reading, faulty):
    (finding,) = reading.explain(reading.crash(project.write("main.py", faulty)), ".").findings
    assert finding.writes[0].line in marked(faulty)


def test_check_passes_a_correct_program(project, reading, correct):
    assert not reading.crash(project.write("main.py", correct))
    assert [(finding["code"], finding["writes"][0]["line"]) for finding in reading.check()] == []
