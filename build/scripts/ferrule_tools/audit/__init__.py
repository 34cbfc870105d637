"""Finds what would stop a wheel from loading on a machine that its tag admits."""

from ferrule_tools.audit.engine import RULES, audit_wheel
from ferrule_tools.audit.report import Finding, Report
from ferrule_tools.audit.show import render, render_markdown

__all__ = ["RULES", "Finding", "Report", "audit_wheel", "render", "render_markdown"]
