"""The command that builds the op library again, from wherever this copy was installed."""

import importlib.metadata
import json
import pathlib
import shlex
import sys
import urllib.parse


def _recorded_origin(site: pathlib.Path) -> dict:
    """What the installer wrote to direct_url.json, or nothing."""
    for found in importlib.metadata.distributions(name="tf-optim", path=[str(site)]):
        try:
            return dict(json.loads(found.read_text("direct_url.json") or "{}"))
        except (OSError, ValueError, TypeError):
            break
    return {}


def _source(site: pathlib.Path) -> list[str] | None:
    """pip's arguments for the source of the package in `site`, if it can still be reached."""
    if (site / "build_support" / "native.py").exists():
        return ["--editable", str(site)]
    origin = _recorded_origin(site)
    url = origin.get("url", "")
    parts = urllib.parse.urlsplit(url)
    local = urllib.parse.unquote(parts.path) if parts.scheme == "file" else None
    if not url or parts.path.endswith(".whl") or (local and not pathlib.Path(local).exists()):
        return None
    if vcs := origin.get("vcs_info"):
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    if "subdirectory" in origin:
        return [f"{url}#subdirectory={origin['subdirectory']}"]
    return [local if local and not vcs else url]


def advice(site: pathlib.Path) -> str:
    """How to rebuild the package that lies in the folder `site`.

    It never names the package to pip: on an index, that name could be anybody's.
    """
    source = _source(site)
    pip = [sys.executable, "-m", "pip", "install"]
    # pip's cache may hold the very wheel that is to be replaced.
    command = shlex.join(
        [*pip, "--force-reinstall", "--no-deps", "--no-cache-dir", *(source or ".")]
    )
    where = "" if source else " in a checkout of tf_optim"
    return (
        f"To build the op library for this environment, with a C++17 compiler installed, run{where}"
        f" `TF_OPTIM_REQUIRE_NATIVE=1 {command}`."
    )
