"""Adds the `ifs` binary to the wheel of a release. Any other build gives the Python package alone."""

import os
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class AddBinary(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        """`scripts/release` names the unpacked archive, and the kind of machine that its binary is for."""
        if "IFS_WHEEL_PREFIX" not in os.environ:
            return
        prefix, machine = Path(os.environ["IFS_WHEEL_PREFIX"]), os.environ["IFS_WHEEL_MACHINE"]
        build_data["shared_scripts"] = {str(prefix / "bin/ifs"): "ifs"}
        build_data["shared_data"] = {str(prefix / "share"): "share"}
        # The binary is static, so it runs beside any C library. Versions of pip before 20.3 know only the first tag.
        build_data["tag"] = f"py3-none-manylinux2014_{machine}.manylinux_2_17_{machine}.musllinux_1_1_{machine}"
        build_data["pure_python"] = False
