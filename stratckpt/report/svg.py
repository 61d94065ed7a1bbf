"""The pictures of `grid` as one SVG file."""

from collections.abc import Iterable
from xml.etree import ElementTree

from rich.cells import cell_len

from stratckpt.report.grid import Picture
from stratckpt.text import printable

MAX_CELLS_EACH_WAY = 64
_CHARACTER = 8
_LINE = 28
_MARGIN = 16


def svg(pictures: Iterable[Picture]) -> bytes:
    style = {"font-family": "ui-monospace, monospace", "font-size": "13", "fill": "#1f2328"}
    root = ElementTree.Element("svg", {"xmlns": "http://www.w3.org/2000/svg", **style})
    ElementTree.SubElement(root, "rect", width="100%", height="100%", fill="white")
    right, top = 0, _MARGIN

    def write(text: str, x: int, y: int, **attributes: str) -> None:
        place = {"x": str(x), "y": str(y + _LINE // 2 + 4)}
        named = {key.replace("_", "-"): value for key, value in attributes.items()}
        ElementTree.SubElement(root, "text", place | named).text = printable(text)

    for picture in pictures:
        left = _MARGIN + _width(label for label, _ in picture.rows)
        width = _width([*picture.columns, *(c.text for _, cells in picture.rows for c in cells)])
        write(picture.title, _MARGIN, top, font_weight="bold")
        write(picture.caption, _MARGIN, top + _LINE * 2 // 3, fill="#59636e")
        top += _LINE * 3 // 2
        for column, heading in enumerate(picture.columns):
            write(heading, left + column * width + width // 2, top, text_anchor="middle")
        for label, cells in picture.rows:
            top += _LINE
            write(label, left - _CHARACTER, top, text_anchor="end")
            for column, cell in enumerate(cells):
                x, size = left + column * width, {"width": str(width), "height": str(_LINE)}
                fill = cell.colour or "white"
                ElementTree.SubElement(
                    root, "rect", size, x=str(x), y=str(top), fill=fill, stroke="white"
                )
                write(cell.text, x + width // 2, top, text_anchor="middle")
        headings = _MARGIN + _width([picture.title, picture.caption])
        right = max(right, headings, left + len(picture.columns) * width)
        top += _LINE + _MARGIN
    right += _MARGIN
    root.attrib |= {"width": str(right), "height": str(top), "viewBox": f"0 0 {right} {top}"}
    ElementTree.indent(root)
    return bytes(ElementTree.tostring(root, "utf-8")) + b"\n"


def _width(texts: Iterable[str]) -> int:
    return (2 + max(cell_len(printable(text)) for text in texts)) * _CHARACTER
