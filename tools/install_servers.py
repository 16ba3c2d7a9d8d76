"""Installs those of Redis, Postgres, Node, Ruby and Go that the tests would not find."""

import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ninelives.harness.model.errors import ServerUnavailable
from ninelives.harness.services.postgres.server import find_postgres_directory
from ninelives.harness.services.process import is_accessible_to_servers
from ninelives.harness.services.redis.service import find_redis_server

PREFIX = Path(sys.prefix).parent / ".servers"


class Package(NamedTuple):
    conda_spec: str
    debian_name: str
    is_installed: Callable[[], bool]


def has_server(find_server: Callable[[], Path]) -> bool:
    try:
        find_server()
    except ServerUnavailable:
        return False
    return True


def has_program(name: str) -> bool:
    return bool(shutil.which(name) or shutil.which(name, path=PREFIX / "bin"))


def find_conda() -> str | None:
    return shutil.which("micromamba") or shutil.which("conda")


def has_ruby() -> bool:
    """Before 3.3 its timers stay real, so an older one does only if there is no conda."""
    ruby = shutil.which("ruby", path=PREFIX / "bin") or shutil.which("ruby")
    if not (ruby and find_conda()):
        return bool(ruby)
    return not subprocess.run([ruby, "-e", "exit RUBY_VERSION.to_f >= 3.3"]).returncode


POSTGRES = Package("postgresql", "postgresql", partial(has_server, find_postgres_directory))
PACKAGES = (
    Package("redis-server", "redis-server", partial(has_server, find_redis_server)),
    POSTGRES,
    # The tests of virtual time run programs in these languages.
    Package("nodejs>=26", "nodejs", partial(has_program, "node")),
    Package("ruby", "ruby", has_ruby),
    Package("go-nocgo", "golang-go", partial(has_program, "go")),
)


def install_from_conda_forge(packages: list[Package]) -> None:
    # Under root, Postgres runs as nobody, who cannot reach a project in /root.
    if not is_accessible_to_servers(PREFIX.parent):
        packages = [package for package in packages if package is not POSTGRES]
    conda = find_conda()
    if conda and packages:
        subcommand = "install" if PREFIX.exists() else "create"
        channel_options = ["--override-channels", "--channel", "conda-forge"]
        specs = [package.conda_spec for package in packages]
        subprocess.run(
            [conda, subcommand, "--yes", "--quiet", "--prefix", PREFIX, *channel_options, *specs]
        )


def install_from_debian(packages: list[Package]) -> None:
    sudo_prefix = [] if os.geteuid() == 0 else ["sudo"]
    if all(map(shutil.which, [*sudo_prefix, "apt-get"])):
        apt = [*sudo_prefix, "env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "--quiet"]
        names = [package.debian_name for package in packages]
        subprocess.run([*apt, "update"])
        subprocess.run([*apt, "install", "--yes", "--no-install-recommends", *names])


def find_missing_packages() -> list[Package]:
    return [package for package in PACKAGES if not package.is_installed()]


def main() -> None:
    missing_packages = find_missing_packages()
    for install in (install_from_conda_forge, install_from_debian):
        if missing_packages:
            install(missing_packages)
            missing_packages = find_missing_packages()
    if missing_packages:
        names = ", ".join(package.debian_name for package in missing_packages)
        sys.exit(
            f"The tests need {names}. Install them with your system's "
            "package manager, or put micromamba or conda on PATH and retry."
        )


if __name__ == "__main__":
    main()
