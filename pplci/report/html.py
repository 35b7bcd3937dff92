"""Renders a description as HTML: a fragment for a notebook, or a self-contained page."""

import base64
import hashlib

import jinja2

from pplci.errors import BudgetError, NotApplicableError
from pplci.report.blocks import Description, Plot, Table

# One and a half times a display's nominal 96, which keeps small labels sharp.
_DOTS_PER_INCH = 144
_MAX_ROWS_WITHOUT_SEARCH = 50


def render_fragment(description: Description) -> str:
    """What a notebook shows for a result."""
    return _ENVIRONMENT.get_template("fragment.html").render(description=description)


def render_page(title: str, description: Description) -> str:
    """A page that loads no external resource, and may run no script but the one that searches its tables."""
    description = [
        block._replace(searchable=True)
        if isinstance(block, Table) and len(block.rows) > _MAX_ROWS_WITHOUT_SEARCH
        else block
        for block in description
    ]
    is_searchable = any(isinstance(block, Table) and block.searchable for block in description)
    script = _ENVIRONMENT.get_template("search.js").render() if is_searchable else ""
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    template = _ENVIRONMENT.get_template("report.html")
    return template.render(title=title, description=description, script=script, digest=digest)


def _embed_image(plot: Plot) -> dict[str, object] | None:
    """The image's data URL, and its width, which limits how far a page shrinks it. None if it cannot be drawn."""
    from pplci.report.canvas import render_image

    try:
        content, width_inches = render_image(plot.draw, "png", _DOTS_PER_INCH)
    except NotApplicableError, BudgetError:
        return None
    return {"url": "data:image/png;base64," + base64.b64encode(content).decode(), "inches": width_inches}


_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.PackageLoader("pplci.report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_ENVIRONMENT.filters.update(type_name=lambda block: type(block).__name__, embed_image=_embed_image)
