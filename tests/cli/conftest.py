from pathlib import Path

import pandas as pd
import pytest

from jaxmap.cli.main import main

CONFIG = """data = "table.csv"
by = "sample"
model = "y ~ Normal(a * t, noise)"
[parameters]
a = { init = 1.0 }
[shared]
noise = 0.5
"""
TABLE = """sample,t,y,note
T,2,3.5,"a, b"
007,0.5,1234.5,é
NA,1.25,-0.25,
007,1.5,2234.5,x
NA,2.25,-0.5,"two
lines"
T,3,4.5,1
"""


@pytest.fixture
def run(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(table=TABLE, config=CONFIG, *arguments):
        """The exit code, what was printed, and the output."""
        Path("table.csv").write_bytes(table if isinstance(table, bytes) else table.encode())
        Path("job.toml").write_text(config, "utf-8")
        code, output = main(["fit", "job.toml", *map(str, arguments)]), Path("job_fits.csv")
        text = {"dtype": {"sample": str}, "keep_default_na": False}
        return code, "".join(capsys.readouterr()), pd.read_csv(output, **text) if output.exists() else None

    return run
