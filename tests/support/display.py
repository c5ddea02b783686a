"""Reading the table that a notebook shows."""

from xml.etree import ElementTree


def parse(page):
    """Each row's other cells by its first. A page that is not well formed raises."""
    rows = [[cell.text or "" for cell in row] for row in ElementTree.fromstring(page).iter("tr")]
    return {name: cells for name, *cells in rows[1:]}


def rows_of(obj):
    return parse(obj._repr_html_())
