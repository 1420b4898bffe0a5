"""Sphinx's settings, for `make docs`. The site has the repository's own pages, so that links hold in both."""

import re

import ofg  # noqa: F401  (under autodoc, PyTensor's import would log its settings)

project, root_doc = "ofg", "README"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme, html_title, html_show_copyright = "furo", "ofg", False
myst_heading_anchors = 4
autodoc_default_options = {"members": True}
autodoc_typehints = "none"  # the docstrings give the types in fewer words
autodoc_inherit_docstrings = False
napoleon_use_ivar = True
napoleon_use_param = napoleon_use_rtype = False
default_role = "code"


def add_sidebar(app, name, source):
    """It lists the pages in the order of the README's table."""
    if name == root_doc:
        pages = [*re.findall(r"^\| \[.*?\]\((.*?)\.md\)", source[0], re.MULTILINE), "examples/DATA", "CHANGELOG"]
        source[0] += "\n".join(["\n```{toctree}", ":hidden:", *pages, "```"])


def skip_member(app, kind, name, member, is_skipped, options):
    """The methods of the public classes are PyTensor's or internal, but for the two that set a rule."""
    is_rule = getattr(member, "__qualname__", None) in ("TracedOp.pullback", "TracedOp.pushforward")
    return is_skipped or (kind != "module" and not is_rule)


def setup(app):
    app.connect("autodoc-skip-member", skip_member)
    app.connect("source-read", add_sidebar)
