"""The commands that look at a running job from outside. Each joins it as one more process.

| Module | Holds |
|---|---|
| `ps`, `status`, `logs`, `debug`, `trace` | one command each |
| `_jobs` | finding this user's jobs on this host, and joining one |
| `_survey` | asking every agent and process of the job |
| `_report` | their answers as one document, with cycles of waits and the stores |
| `_render` | that document as text, with equal ranks folded |
"""
