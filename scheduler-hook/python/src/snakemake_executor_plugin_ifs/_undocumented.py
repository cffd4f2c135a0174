"""The one question that Snakemake's interface for plugins leaves open: is this job just a command for a shell?

Nothing else in the package goes beyond that interface. This module only reads, and no answer means the job script,
which is right for every job.
"""

import tempfile
from typing import Any


def plain_shell(job: Any) -> str | None:
    """The workflow's shell, if the job is a `shell` directive with no shadow folder and with the default `tmpdir`."""
    try:
        from snakemake.shell import shell  # noqa: TID251 - `shell.executable` is documented, but not its getter.

        if not job.is_shell or job.is_shadow:
            return None
        # A remote executor is shown a placeholder for `tmpdir`, whether or not the workflow sets it.
        resources = job.rule.expand_resources(job.wildcards_dict, job.input, job.attempt)
        return (shell.get_executable() or "/bin/sh") if resources.get("tmpdir") == tempfile.gettempdir() else None
    except (AttributeError, ImportError, TypeError):
        return None
