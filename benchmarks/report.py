"""Measure anew the figures of docs/performance.md, its chart and the README's headlines.

    python benchmarks/report.py [SCRIPT ...]

Each table of the page follows a comment with the command that prints it. All are run, or those of the named scripts.
"""

import argparse
import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs/performance.md"
SECTION = re.compile(r"<!-- (\w+\.py.*) -->\n(?s:.*?)<!-- end -->")


def printed(command):
    script, *arguments = command.split()
    # Where OPENBLAS_CORETYPE is set, it holds NumPy to older, slower kernels than a user's machine runs.
    env = {name: value for name, value in os.environ.items() if not name.startswith("OPENBLAS")}
    line = [ROOT / ".ci/loopback", sys.executable, ROOT / "benchmarks" / script, *arguments]
    output = subprocess.check_output(line, env=env, text=True)
    return re.sub(r"(?m)^\x1b.*\n", "", output).strip()  # Ray reports a killed worker there, in colour


def main():
    commands = SECTION.findall(PAGE.read_text())
    known = list(dict.fromkeys(command.split()[0] for command in commands))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scripts", nargs="*", metavar="SCRIPT", help=", ".join(known))
    scripts = parser.parse_args().scripts or known
    if unknown := set(scripts) - set(known):
        parser.error(f"the page has no table from {', '.join(sorted(unknown))}")
    for environment in ("fluid18", "tf", "torch", "paddle2"):  # built on first use, which needs the network
        subprocess.run([ROOT / "benchmarks/python", environment], check=True, stdout=subprocess.DEVNULL)
    for command in commands:
        if command.split()[0] in scripts:
            print(section := f"<!-- {command} -->\n{printed(command)}\n<!-- end -->", flush=True)
            page = PAGE.read_text()
            old = next(found for found in SECTION.finditer(page) if found[1] == command)
            PAGE.write_text(page[: old.start()] + section + page[old.end() :])


if __name__ == "__main__":
    main()
