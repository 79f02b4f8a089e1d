"""Installs the project as users do, then runs the main job and fetches the chat page.

    python .ci/check_install.py wheel|git|transformers [OPTIONS FOR RUN AND SERVE]

It uses a fresh virtual environment outside the checkout, with no compiler on the PATH. `git`
installs the last commit, and `transformers` the wheel beside that package.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import urllib.request
import venv
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]


def main(source, *options):
    assert source in ("wheel", "git", "transformers"), __doc__
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        venv.create("venv", symlinks=True, with_pip=True)
        programs = Path("venv/bin").resolve()
        (programs / "git").symlink_to(shutil.which("git"))
        os.environ |= {"PATH": str(programs), "FORWARDPASS_CACHE": f"{folder}/cache"}
        os.environ.pop("PYTHONPATH", None)

        if source == "transformers":
            install("transformers")
        install(f"git+{CHECKOUT.as_uri()}" if source == "git" else build_wheel())
        subprocess.run(["pip", "check"], check=True)
        if source == "transformers":
            both = "from transformers import AutoTokenizer; from forwardpass import LLM"
            subprocess.run(["python", "-c", both], check=True)
        check_answer(options)
        check_page(options)


def install(target):
    subprocess.run(["pip", "install", "--quiet", "--no-compile", target], check=True)


def build_wheel():
    subprocess.run(["pip", "wheel", "--quiet", "--no-deps", CHECKOUT], check=True)
    [wheel] = Path().glob("forwardpass-*-py3-none-any.whl")
    return wheel


def check_answer(options):
    command = [
        "forwardpass",
        "run",
        "Why is the sky blue?",
        "--seed=0",
        "--max-tokens=80",
        *options,
    ]
    answer = subprocess.check_output(command, stdin=subprocess.DEVNULL, text=True)
    print(answer)
    assert "light" in answer


def check_page(options):
    fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
    command = ["forwardpass", "serve", "--port=0", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = next(found[0] for line in server.stdout if (found := re.search(r"http\S+", line)))
            files = re.findall(r'(?:src|href)="([^"]+\.(?:js|css))"', fetch(url).read().decode())
            assert files and all(fetch(f"{url}/{file.lstrip('/')}").read() for file in files)
            print(f"The page and its {len(files)} files are served.")
        finally:
            server.terminate()
    assert server.returncode == 0


if __name__ == "__main__":
    main(*sys.argv[1:])
