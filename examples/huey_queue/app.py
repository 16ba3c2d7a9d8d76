"""A huey app that knows nothing of ninelives but two variables. As a script, it enqueues."""

import os
import sys
from pathlib import Path

from huey import RedisHuey

huey = RedisHuey("mail", url=os.environ["NINELIVES_URL"])


def report(line):
    with Path(os.environ["NINELIVES_REPORTS"]).open("a") as reports:
        reports.write(f"{line}\n")


@huey.task()
def send(job):
    report(f"start {job}")
    report(f"end {job}")


if __name__ == "__main__":
    import app  # huey names a task by its module, which must not be __main__.

    app.send(sys.argv[1])
