"""Building an HTML page that needs no other file. Plain strings are escaped wherever they go."""

import base64
import html
from collections.abc import Iterable, Sequence

STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1d2330; background: #fff; max-width: 72rem; margin: 2rem auto;
  padding: 0 1rem; overflow-wrap: break-word }
section { border-top: 2px solid #dde1e8; margin-top: 2.5rem }
table { border-collapse: collapse; font-size: 0.9rem; font-variant-numeric: tabular-nums }
th, td { text-align: left; vertical-align: top; padding: 0.25rem 0.9rem 0.25rem 0; border-bottom: 1px solid #e6e9ef }
th { vertical-align: bottom }
.scroll { overflow-x: auto; max-width: 100% }
.row { display: flex; flex-wrap: wrap; gap: 1rem 3rem; align-items: flex-start }
.row > div { max-width: 100%; flex: 1 1 24rem }
figure { margin: 0 }
img { max-width: 100% }
.row img { max-height: 24rem; object-fit: contain; object-position: left }
figcaption, .note { color: #586174; font-size: 0.85rem }
summary { cursor: pointer; margin: 0.75rem 0 }
"""
# Even if some text were to get through unescaped, it could neither run nor fetch anything.
POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


class Html(str):
    """Markup, as against text."""


def _markup(parts: Iterable[object]) -> str:
    return "".join(part if isinstance(part, Html) else html.escape(str(part)) for part in parts)


def element(tag: str, *children: object, **attributes: str) -> Html:
    """An HTML element. A trailing underscore is dropped from an attribute's name, as in `class_`."""
    listed = "".join(f' {name.rstrip("_")}="{html.escape(value)}"' for name, value in attributes.items())
    return Html(f"<{tag}{listed}>{_markup(children)}</{tag}>")


def table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> Html:
    """A table that scrolls sideways if it is too wide."""
    head = element("thead", element("tr", *(element("th", name) for name in header)))
    body = element("tbody", *(element("tr", *(element("td", cell) for cell in row)) for row in rows))
    return element("div", element("table", head, body), class_="scroll")


def picture(png: bytes, caption: str) -> Html:
    """A captioned figure with the PNG embedded."""
    image = Html(f'<img alt="{html.escape(caption)}" src="data:image/png;base64,{base64.b64encode(png).decode()}">')
    return element("figure", image, element("figcaption", caption))


def document(title: str, *body: object) -> str:
    """The whole page, with its style sheet and content security policy."""
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{POLICY}">'
        f"{element('title', title)}<style>{STYLE}</style></head>\n{element('body', *body)}</html>\n"
    )
