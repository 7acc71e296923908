"""Runs notebooks at full size and stores their outputs: python -m tests.docs.refresh_notebooks examples/1-*.ipynb"""

import os
import sys
import tempfile

import nbformat
from nbclient import NotebookClient

if __name__ == "__main__":
    os.environ["PLOTLY_RENDERER"] = "png"  # GitHub shows no interactive figure
    for path in sys.argv[1:]:
        notebook = nbformat.read(path, 4)
        with tempfile.TemporaryDirectory() as folder:
            NotebookClient(notebook, record_timing=False, coalesce_streams=True).execute(cwd=folder)
        for cell in notebook.cells:
            if cell.cell_type == "code":  # progress bars and warnings hold this machine's paths
                cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
        notebook.metadata.pop("widgets", None)
        nbformat.write(notebook, path)
