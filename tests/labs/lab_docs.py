"""Runs the docs' programs that need hosts."""

import sys

from ci.labs.pythons import client_environ


def run_program(network, program, **env):
    """Runs a block on the client's host, and returns its output."""
    output = network.client.run(sys.executable, "-c", program.text, env={**client_environ(), **env})
    assert program.unprinted(output) == []
    return output
