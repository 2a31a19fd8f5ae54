import hashlib
import json
import shutil
import tarfile
from pathlib import Path

import pytest

from tests.release.recorded import HERE, RELEASED


def digest(value):
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def stamp(file):
    return f"{file.stat().st_mtime_ns} {file.stat().st_ctime_ns}"


@pytest.fixture(scope="session")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(HERE / "format-1.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture
def released(unpacked, tmp_path):
    """What the first release wrote, as if it had written it in this folder and no file had been touched since."""
    shutil.copytree(unpacked, tmp_path, copy_function=shutil.copyfile, dirs_exist_ok=True)
    for file in tmp_path.rglob("store.json"):
        file.write_text(file.read_text().replace(RELEASED["folder"], str(tmp_path)))
    for file in tmp_path.glob("runs/*/run.json"):
        summary = json.loads(file.read_text().replace(RELEASED["folder"], str(tmp_path)))
        for pin in summary["stores"].values():
            source = Path(pin["sources"][0])
            version = [str(source), source.stat().st_size, stamp(source)]
            if source.suffix == ".en":
                target = source.with_suffix(".de")
                version = [str(source), version[1] + target.stat().st_size, f"{version[2]} {target} {stamp(target)}"]
            pin["key"]["files"] = digest([digest([version])])
        file.write_text(json.dumps(summary))
