import doctest
import re
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def test_stored_pictures_are_those_that_the_tour_draws(tmp_path, monkeypatch):
    """If this fails after a change to the pictures, run `make pictures`."""
    monkeypatch.chdir(tmp_path)
    tour = (DOCS / "tour.md").read_text(encoding="utf-8")
    examples = doctest.DocTestParser().get_doctest(re.sub("(?m)^```.*", "", tour), {}, "tour", "tour.md", 0)
    assert doctest.DocTestRunner().run(examples).failed == 0
    shown = re.findall(r"\]\(pictures/(.+?)\)", tour)
    assert sorted(shown) == sorted(path.name for path in tmp_path.iterdir()) != []
    assert [name for name in shown if (tmp_path / name).read_text() != (DOCS / "pictures" / name).read_text()] == []
