"""Sphinx's settings for `make docs`. The source folder is the whole repository, so links work there and on the site."""

import sys
from pathlib import Path

import moe

SITE = Path(__file__).parent / "site"
sys.path.insert(0, str(SITE))

project = "ragged-moe"
release = moe.__version__
extensions = [
    "myst_nb",
    "sphinx.ext.autodoc",
    "sphinx.ext.autosummary",
    "sphinx.ext.napoleon",
    "sphinx_copybutton",
    "pages",
    "reference",
]

root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "docs/*", "docs/reference/*", "experiments/**.md"]
exclude_patterns = [".*", "build", "runs", "tests", "docs/runs"]  # Only so that they are not searched.
myst_heading_anchors = 3
smartquotes_action = "D"  # Quotes stay straight, since they enclose values to type.
nb_execution_mode = "off"

templates_path = [str(SITE / "templates")]
default_role = "py:obj"  # In a docstring, `name` becomes a link if the reference has that name.
maximum_signature_line_length = 88
napoleon_use_rtype = False
toc_object_entries_show_parents = "hide"

html_theme = "sphinx_book_theme"
html_title = project
html_theme_options = {"navbar_persistent": [], "use_download_button": False, "footer_content_items": []}
html_static_path = ["site/static"]
html_css_files = ["manual.css"]
html_extra_path = ["site/index.html"]
html_copy_source = False
