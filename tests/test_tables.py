from xml.etree import ElementTree

from metatf._tables import Table

MARKUP = "[bold]<b>&\x1b[31m\n"
SHOWN = "[bold]<b>&\\x1b[31m\\n"


def test_columns_line_up_and_figures_align_right():
    table = Table(["name", ">count", "note"], [("層", 1200, None), ("a", 3, "b")], ("total", 1203, ""))
    assert str(table).splitlines() == [
        "name   count  note",
        "層     1,200",
        "a          3  b",
        "total  1,203",
    ]


def test_a_name_stays_text_wherever_it_is():
    table = Table([MARKUP], [[MARKUP]], [MARKUP], [MARKUP])
    assert str(table).splitlines() == [SHOWN] * 4
    assert list(ElementTree.fromstring(f"<div>{table.html()}</div>").itertext()) == [SHOWN] * 4
