import json
import shutil

import pytest


@pytest.fixture
def changed(standin, tmp_path):
    """A copy of a stand-in with some of its JSON files changed. None removes a file, and `...` removes a key."""

    def make(name="tiny", **files):
        folder = shutil.copytree(standin(name), tmp_path / f"model-{len(list(tmp_path.iterdir()))}")
        for stem, changes in files.items():
            path = folder / f"{stem}.json"
            if changes is None:
                path.unlink()
                continue
            content = (json.loads(path.read_text()) if path.exists() else {}) | changes
            path.write_text(json.dumps({key: value for key, value in content.items() if value is not ...}))
        return folder

    return make
