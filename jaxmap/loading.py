"""Opening what `Result.save` or a checkpoint wrote."""

import os

from jaxmap import archive
from jaxmap.conjugate.regression import RidgeResult
from jaxmap.result import Result


def load(path: str | os.PathLike[str]) -> Result:
    """A saved result. Its large arrays stay on disk, and are read as they are used."""
    if os.path.isdir(path):
        raise ValueError(f"{path} is a folder. Load one file, or run the job again with this folder as its checkpoint.")
    fields = archive.read(path)._asdict()
    extras, prefix = fields.pop("extras"), "hyperparameters/"
    fields["hyperparameters"] = {k.removeprefix(prefix): v[()] for k, v in extras.items() if k.startswith(prefix)}
    if "log_evidence" in extras:
        fields["find_evidence"] = lambda: extras["log_evidence"]
    return RidgeResult(**fields, root=extras["root"]) if "root" in extras else Result(**fields)
