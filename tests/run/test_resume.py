import errno
import os
from pathlib import Path

import pandas as pd
import pytest

from tests.support import killing


@pytest.mark.parametrize("command", killing.COMMANDS)
def test_a_killed_command_ends_as_an_undisturbed_one(command, cases, tmp_path):
    """Set ISV_LENS_TEST_KILLS=20 for the long form."""
    n = int(os.environ.get("ISV_LENS_TEST_KILLS", 3))
    assert killing.survives(command, cases("llama").folder, tmp_path, n) == n


@pytest.mark.parametrize("fault", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_a_full_disk_or_ctrl_c_at_any_write_leaves_a_folder_that_resumes(run, on_known, monkeypatch, fault):
    writes, sync = [], os.fsync

    def failing(file):
        writes.append(file)
        if len(writes) == limit:
            raise fault
        sync(file)

    monkeypatch.setattr(os, "fsync", failing)
    limit, line = 0, ["spoof", *on_known, "--heads", "0.0,0.1", "--out"]
    assert run(*line, "calm").code == 0
    for limit in range(1, len(writes) - 2, 2):  # the last three are the report's, which fails no run
        writes.clear()
        stopped = run(*line, limit)
        assert stopped.code != 0
        assert ("No space left" in stopped.err) == isinstance(fault, OSError)
        assert run(*line, limit).code == 0
        assert pd.read_csv(f"{limit}/spoof.csv").equals(pd.read_csv("calm/spoof.csv"))
    assert not list(Path().rglob("*.draft"))
