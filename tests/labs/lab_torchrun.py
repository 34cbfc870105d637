"""Runs one torchrun on each host."""

from ci.labs.network import wait_until


def launch(commands, env):
    """Gives all that they printed, on stdout and on stderr. Each host's command must succeed."""
    launchers, logs = [], []
    for host, command in commands.items():
        logs.append([host.folder / f"torchrun.{stream}" for stream in ("out", "err")])
        with logs[-1][0].open("w") as stdout, logs[-1][1].open("w") as stderr:
            launchers.append(host.start(*command, env=env, stdout=stdout, stderr=stderr))

    def over():
        # When one has failed, torch keeps the others trying to reach it for half an hour.
        statuses = [launcher.poll() for launcher in launchers]
        return any(statuses) or None not in statuses

    try:
        wait_until(over, "the launchers to end", 240)
    finally:
        out, err = ("".join(log.read_text() for log in each) for each in zip(*logs, strict=True))
        print(out, err)
    assert [launcher.poll() for launcher in launchers] == [0] * len(launchers)
    return out, err
