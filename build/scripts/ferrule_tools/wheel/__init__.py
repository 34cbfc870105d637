"""From a project to a portable wheel."""
