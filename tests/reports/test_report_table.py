from ossd_jax.reports.report_table import ReportTable

TABLE = ReportTable(["class", "count", "AP"], [["<a|b>\x1b", 1200, 0.5], ["van", 3, None]], title="Classes")


def test_text_aligns_columns_and_replaces_control_characters():
    assert TABLE.to_text().split("\n") == [
        "Classes",
        "class   count     AP",
        "<a|b>?  1,200  0.500",
        "van         3      -",
    ]


def test_markdown_escapes_pipes():
    assert TABLE.to_markdown().split("\n") == [
        "| class   | count | AP    |",
        "| ------- | ----- | ----- |",
        r"| <a\|b>? | 1,200 | 0.500 |",
        "| van     | 3     | -     |",
    ]


def test_html_escapes_cells():
    assert (
        "<tr><th>class</th><th>count</th><th>AP</th></tr>\n<tr><td>&lt;a|b&gt;?</td><td>1,200</td>" in TABLE.to_html()
    )
