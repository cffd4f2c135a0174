"""The two questions about a job that Snakemake's interface for plugins leaves open.

Nothing else in the package goes beyond that interface. This module only reads, and no answer means a plain job
script, as any executor would write.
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


def has_pipe(job: Any) -> bool:
    """Whether it is a group whose members must all run at once."""
    return any(getattr(it, "is_pipe", False) or getattr(it, "is_service", False) for it in getattr(job, "jobs", ()))
