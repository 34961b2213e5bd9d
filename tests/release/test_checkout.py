import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

CHECKOUT = Path(__file__).parents[2]


def test_every_source_folder_is_a_package_so_that_the_import_contracts_see_it():
    folders = {file.parent for file in (CHECKOUT / "helix_dbos").rglob("*.py")}
    assert [folder.name for folder in folders if not (folder / "__init__.py").exists()] == []


def test_lock_file_pins_every_declared_dependency_and_names_no_host():
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())
    groups = [
        project["project"]["dependencies"],
        *project["project"]["optional-dependencies"].values(),
        *project["dependency-groups"].values(),
    ]
    lock = (CHECKOUT / "requirements.lock").read_text()
    pins = dict(line.split()[0].split("==") for line in lock.splitlines() if not line.startswith("#"))
    for wanted in (Requirement(line) for group in groups for line in group):
        pin = pins.get(canonicalize_name(wanted.name))
        assert pin and wanted.specifier.contains(pin, prereleases=True), f"{wanted} needs: make lock"
    assert "://" not in lock
