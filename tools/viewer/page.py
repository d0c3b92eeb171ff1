"""Assembly of a self-contained HTML page, which makes no request to any other host.

A page is the output of `render_page_start`, then any number of `render_data_block`, then `render_page_end`.
"""

import json
from pathlib import Path
from string import Template
from typing import Any, Literal

from plotly.offline import get_plotlyjs

from .. import colours

type PageName = Literal["monitor", "report"]

# In execution order.
_SHARED_SCRIPTS = "dom.js", "planes.js", "heads.js", "anatomy.js", "body.js", "charts.js", "tables.js"
_CSS_COLOURS = {
    "left": colours.LEFT,
    "right": colours.RIGHT,
    "head": colours.HEAD,
    "usable": colours.USABLE,
    "unusable": colours.UNUSABLE,
    "phantom": colours.PHANTOM,
    "neutral": colours.NEUTRAL,
}


def render_page_start(page_name: PageName) -> str:
    """Return the HTML head and the static body of the page `page_name`."""
    variables = "".join(f"--{name}: {colour};" for name, colour in _CSS_COLOURS.items())
    style = f":root {{{variables}}}\n{_read_asset('page.css')}"
    return Template(_read_asset("page.html")).substitute(name=page_name, style=style)


def render_data_block(block_id: str, data: Any) -> str:
    """Return a script element with the id `block_id` that contains `data` as JSON. The page parses it on demand."""
    text = json.dumps(data, allow_nan=False, separators=(",", ":"))
    escaped_text = text.replace("<", r"\u003c")  # a series name may contain "</script>"
    return f'<script type="application/json" id="{block_id}">{escaped_text}</script>\n'


def render_page_end(page_name: PageName, page_data: dict[str, Any]) -> str:
    """Return the scripts and closing tags of the page `page_name`. The scripts access `page_data` as `pageData`."""
    scripts = "\n".join(_read_asset(file_name) for file_name in (*_SHARED_SCRIPTS, f"{page_name}.js"))
    data_block = render_data_block("page-data", page_data)
    return f"{data_block}<script>{get_plotlyjs()}</script>\n<script>{scripts}</script>\n</body>\n</html>\n"


def _read_asset(file_name: str) -> str:
    return Path(__file__).with_name(file_name).read_text("utf-8")
