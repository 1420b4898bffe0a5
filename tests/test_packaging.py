import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT, run_python

pytestmark = pytest.mark.slow

SOURCES = ["ofg", "gradients", "backends", "distributions"]


def run(*command, cwd):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def copy_checkout(source, has_links):
    for folder in SOURCES:
        shutil.copytree(ROOT / folder, source / folder, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    for folder in () if has_links else SOURCES[1:]:  # as Git writes them on Windows
        (source / "ofg" / folder).unlink()
        (source / "ofg" / folder).write_text(f"../{folder}")


def test_a_checkout_without_links_imports_its_own_layers(tmp_path):
    copy_checkout(tmp_path, has_links=False)
    printed = run_python("import ofg; print(ofg.gradients.softmax.__file__)", cwd=tmp_path)
    assert printed.strip() == str(tmp_path / "gradients/softmax.py")


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_installed_copy_runs_the_demo_outside_the_checkout(route, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    copy_checkout(source, has_links=route == "git")
    if route == "wheel":
        run(sys.executable, "-m", "build", "--no-isolation", cwd=source)
        (requirement,) = (source / "dist").glob("*.whl")
    else:
        identity = [
            "-c",
            "user.name=test",
            "-c",
            "user.email=test@example.invalid",
            "-c",
            "commit.gpgsign=false",
        ]
        for arguments in (["init"], ["add", "."], [*identity, "commit", "-m", "Copy"]):
            run("git", *arguments, cwd=source)
        requirement = f"git+{source.as_uri()}"
    options = ["--no-deps", "--no-build-isolation", "--target", site]
    run(sys.executable, "-m", "pip", "install", *options, requirement, cwd=tmp_path)
    assert [path.name for path in site.iterdir() if path.suffix != ".dist-info"] == ["ofg"]
    assert (site / "ofg/py.typed").exists()
    assert len(list(site.rglob("*.py"))) == sum(len(list((ROOT / folder).rglob("*.py"))) for folder in SOURCES)

    shutil.copytree(ROOT / "examples", tmp_path / "demo")
    code = f"""
        import sys, defective_circuits
        if {route == "wheel"}:  # both routes install the same files, so once is enough
            defective_circuits.main()
        files = [module.__file__ for name, module in sys.modules.items() if name.split(".")[0] == "ofg"]
        assert all(file.startswith({str(site)!r}) for file in files), files
    """
    printed = run_python(code, cwd=tmp_path / "demo", PYTHONPATH=str(site))
    assert route != "wheel" or "-293.03289" in printed


def test_an_old_python_gets_a_one_line_message(tmp_path):
    old = tmp_path / "python"
    old.write_text(f'#!/bin/sh\nexec {sys.executable} -c "import sys; sys.version_info = (3, 13, 7); $2"\n')
    old.chmod(0o755)
    command = ["make", "--no-print-directory", "--dry-run", "demo", f"PYTHON={old}"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    (line,) = (result.stdout + result.stderr).splitlines()
    assert result.returncode != 0
    assert "needs Python 3.14 or later" in line
