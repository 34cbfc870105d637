"""The docs' programs that need hosts, which is why the docs' own test passes over them."""

import re
import sys

from ci.labs.pythons import ROOT, client_environ


def program_of(page):
    text = (ROOT / "docs" / page).read_text()
    (program,) = re.findall(r"<!-- fragment -->\n```python\n(.*?)```", text, re.DOTALL)
    return program


def run_page(network, page, **env):
    """Runs the page's program on the client's host, and returns its output."""
    return network.client.run(
        sys.executable, "-c", program_of(page), env={**client_environ(), **env}
    )
