"""Sphinx's settings. The source folder is the checkout, so that the README is the first page."""

project = html_title = "Ferrule"
root_doc = "README"
include_patterns = ["README.md", "CONTRIBUTING.md", "docs/*.md", "docs/api/*.rst"]
exclude_patterns = [".*", "build", "crates", "dist", "reports", "site", "target", "tests"]
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "ci.docs"]

# Headings get the anchors that GitHub gives them, so one link works in both places.
myst_heading_anchors = 4
smartquotes_action = "D"  # dashes, and not quotes

autodoc_default_options = {
    "members": True,
    "undoc-members": True,
    "show-inheritance": True,
    # From all bases but these.
    "inherited-members": "BaseException,OSError,tuple,list,Mapping,StorageReader,StorageWriter",
}
autodoc_member_order = "bysource"
autodoc_typehints = "signature"
autoclass_content = "both"
napoleon_use_ivar = True
add_module_names = False
python_use_unqualified_type_names = True
python_maximum_signature_line_length = 80
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_copy_source = html_show_copyright = False
html_theme_options = {"top_of_page_buttons": []}
