"""In a real Jupyter kernel."""

import re
from types import SimpleNamespace

import pytest
from jupyter_client.manager import start_new_kernel

pytestmark = pytest.mark.xdist_group("notebook")

SAVE = "w = torch.zeros(2, requires_grad=True)\ny = w.exp()"
SILENT = f"{SAVE}\ny.data += 1\ny.sum().backward()\nw.grad.tolist()"


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("notebook")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("IPYTHONDIR", str(folder))
        patch.setenv("JUPYTER_DATA_DIR", str(folder))
        manager, client = start_new_kernel(startup_timeout=120, cwd=folder)
    yield client
    client.stop_channels()
    manager.shutdown_kernel(now=True)


@pytest.fixture
def cell(kernel):
    def cell(source):
        messages = []
        reply = kernel.execute_interactive(source, output_hook=messages.append, timeout=120, stop_on_error=False)
        contents = [message["content"] for message in messages]
        text = "".join(content.get("text", "") + "\n".join(content.get("traceback", [])) for content in contents)
        return SimpleNamespace(
            number=reply["content"]["execution_count"],
            error=reply["content"].get("ename"),
            text=re.sub(r"\x1b\[[\d;]*m", "", text),
            value=next((content["data"]["text/plain"] for content in contents if "data" in content), None),
        )

    assert not cell("import gradsan, torch").error
    yield cell
    cell("%unload_ext gradsan\n%gradsan off")


def test_save_write_and_backward_in_three_cells(cell):
    assert cell("%load_ext gradsan").text == ""
    save, write, use = cell(SAVE), cell("y += 1"), cell("y.sum().backward()")
    assert (save.text, write.text, use.error) == ("", "", "InplaceError")
    report = use.text[use.text.index("error[overwritten-output]") :]
    places = [f"::: Cell In[{save.number}]:2:5", f"--> Cell In[{write.number}]:1:1", f"::: Cell In[{use.number}]:1:1"]
    assert re.findall(r"(?:-->|:::) .*", report.partition("help:")[0]) == places
    assert " 2 | y = w.exp()" in report
    assert "= calls" not in report
    assert "gradsan fix" not in report
    assert use.text.count("error[") == 1

    old, new = re.search(r"^ \d - (.*)\n \d \+ (.*)", report, re.MULTILINE).groups()
    corrected = f"{SAVE}\ny += 1\ny.sum().backward()\nw.grad.tolist()".replace(old, new)
    assert cell(corrected).value == "[1.0, 1.0]"


def test_one_cell_and_only_that(cell):
    assert cell(f"%%gradsan\n{SILENT}").error == "InplaceError"
    assert cell(SILENT).value == "[2.0, 2.0]"


def test_keep_going_keeps_the_cells_value_and_line_numbers_and_reports_on_each_run(cell):
    for _ in range(2):
        done = cell(f"%%gradsan --keep-going\n{SILENT}")
        assert (done.error, done.value) == (None, "[1.0, 1.0]")
        assert " 4 | y.data += 1" in done.text
        assert done.text.endswith("gradsan: 1 fault in 1 backward call\n")


def test_a_cell_without_a_backward_does_not_look_clean(cell):
    assert cell(f"%%gradsan\n{SAVE}").text == "gradsan: nothing was checked: no backward ran\n"


def test_off_and_on_again_and_within_other_magics(cell):
    cell("%load_ext gradsan\n%gradsan off")
    assert cell(SILENT).value == "[2.0, 2.0]"
    cell("%gradsan on --keep-going")
    assert "| y.data += 1" in cell(f"%%capture\n{SILENT}").text
    assert cell(f"%%time\n{SILENT}").text.count("error[") == 1


@pytest.mark.parametrize("switch", ["off", "on"])
def test_a_switch_within_a_cell_loses_no_finding(cell, switch):
    done = cell(f"%gradsan on --keep-going\n{SILENT}\n%gradsan {switch}")
    assert done.text.count("error[data-write]") == 1


def test_a_refused_write_is_explained_after_pytorchs_error(cell):
    done = cell(f"%%gradsan\n{SAVE}\nw += 1")
    assert done.error == "RuntimeError"
    assert done.text.count("error[leaf-write]") == 1


def test_timed_code_is_quoted_and_mended_at_its_line(cell):
    cell("%load_ext gradsan")
    done = cell(f"%%time\n{SAVE}\ny += 1\n%time y.sum().backward()")
    assert re.findall(r"(?:-->|:::) (.*):\d+$", done.text, re.MULTILINE)[-2:] == [
        f"Cell In[{done.number}]:{n}" for n in (4, 5)
    ]
    assert " 4 + y = y + 1" in done.text


def test_help_names_no_command_also_for_a_fault_in_a_file(cell):
    cell(f"%%writefile faulty.py\nimport torch\n{SILENT}")
    done = cell("%%gradsan\nimport faulty")
    assert "--> faulty.py:4" in done.text
    assert "gradsan fix" not in done.text


def test_misuse(cell):
    assert "write `%gradsan on" in cell("%%gradsan --keep\npass").text
