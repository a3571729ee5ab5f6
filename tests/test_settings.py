import re

import pytest

from gradsan import settings
from gradsan.detectors.inplace.codes import Code
from gradsan.model.errors import GradsanError
from gradsan.model.findings import Finding, Frame, Site


def loaded(project, text=""):
    project.write("pyproject.toml", f"[tool.gradsan]\n{text}")
    return settings.load(project.folder)


def written(*sites, **parts):
    return Finding(Code.DATA_WRITE, "", list(sites), **parts)


def test_a_removed_working_folder_is_named(project):
    project.folder.rmdir()
    with pytest.raises(GradsanError, match="working folder has been removed"):
        settings.load()


def test_the_nearest_table_is_found_past_other_projects(project):
    loaded(project, 'keep-going = true\ncopy-limit = "1.5 GiB"')
    project.write("sub/pyproject.toml", "this is [not toml")
    found = settings.load(project.folder / "sub")
    assert (found.keep_going, found.copy_limit) == (True, 3 << 29)
    (project.folder / "sub/.git").mkdir()
    assert settings.load(project.folder / "sub") == settings.Settings()


def test_a_file_saved_on_windows(project):
    (project.folder / "pyproject.toml").write_bytes(b'\xef\xbb\xbf[tool.gradsan]\r\ncopy-limit = "500MB"\r\n')
    assert settings.load(project.folder).copy_limit == 500_000_000


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("keep_going = true", "unknown key `keep_going` in [tool.gradsan]; did you mean `keep-going`?"),
        ("colour = 1", "unknown key `colour` in [tool.gradsan]; the keys are keep-going, "),
        ("ignore = ['data-writes']", "unknown code `data-writes`; did you mean `data-write`?"),
        ("ignore = 'data-write'", "`ignore` must be a list"),
        ("keep-going = 'no'", "`keep-going` must be true or false"),
        ("copy-limit = 4", "`copy-limit` must be a size with its unit"),
        ("select = ['nonfinit']", "unknown detector `nonfinit`; did you mean `nonfinite`?"),
        ("select = []", "`select` is empty"),
        ("ignore = [", "cannot read"),
    ],
)
def test_mistakes_are_named(project, text, message):
    with pytest.raises(GradsanError, match=re.escape(message)):
        loaded(project, text)


def test_a_detector_is_selected_by_either_spelling(project):
    assert loaded(project, "select = ['freed_graph', 'node-error']").select == ("freed_graph", "node_error")


def test_by_code(project):
    assert loaded(project, "ignore = ['data-write']").ignores(written())
    assert not loaded(project, "ignore = ['numpy-write']").ignores(written())


def test_by_package_only_for_the_packages_own_writes(project):
    found = loaded(project, "ignore-packages = ['vector-quantize']")
    inside = Site("main.py", 1, stack=(Frame("main.py", 1), Frame("/env/site-packages/vector_quantize/a.py", 5)))
    assert found.ignores(written(inside))
    assert not found.ignores(written(inside, Site("main.py", 2)))
    assert not found.ignores(written(Site("main.py", 2), saves=[inside]))


@pytest.mark.parametrize(
    ("pattern", "ignored"),
    [
        ("vendor", True),
        ("./vendor/", True),
        ("vendor/**", True),
        ("*/old_*.py", True),
        ("**/deep", True),
        ("**/vendor/**", True),
        ("vend", False),
        ("deep", False),
    ],
)
def test_by_path(project, pattern, ignored):
    site = Site(str(project.folder / "vendor/deep/old_model.py"), 1)
    assert loaded(project, f"ignore-paths = ['{pattern}']").ignores(written(site)) == ignored


@pytest.mark.parametrize(
    ("source", "ignored"),
    [
        ("x.data += 1  # gradsan: ignore[data-write]", True),
        ("x.data += 1  # noqa  #gradsan:ignore[numpy-write, data-write] we know", True),
        ("x.data += 1  # gradsan: ignore", True),
        ("x.data += (\n    1\n)  # gradsan: ignore[data-write]", True),
        ("x.data += 1  # gradsan: ignore[numpy-write]", False),
        ("x.data += 1  # gradsan: ignore[]", False),
        ("x.data += f('# gradsan: ignore')", False),
        ("x.data += 1\ny = 2  # gradsan: ignore", False),
        ("if x.data.add_(1):\n    y = 2  # gradsan: ignore", False),
    ],
)
def test_by_comment(project, source, ignored):
    assert settings.Settings().ignores(written(Site(project.write("m.py", source), 1))) == ignored


def test_a_comment_at_the_origin(project):
    file = project.write("m.py", "act = ReLU(inplace=True)  # gradsan: ignore\nact(x)")
    assert settings.Settings().ignores(written(Site(file, 2), origins=[Site(file, 1)]))


def test_an_unknown_code_in_a_comment_is_named(project):
    file = project.write("m.py", "x.data += 1  # gradsan: ignore[dat-write]")
    with pytest.raises(GradsanError, match=r"m\.py:1: unknown code `dat-write`"):
        settings.Settings().ignores(written(Site(file, 1)))
