"""Which addresses are the dashboard's, and which of the API's its pages link to."""

import re
from collections.abc import Mapping
from urllib.parse import urlencode

LIST_PARAMETERS = ("status", "kind", "tag", "cursor")
ASSETS = ("style.css", "icon.svg", "live.js", "patch.js", "proof.js")
OPEN_PAGES = frozenset({"/docs", "/jobs", "/jobs/", "/sign-in", "/sign-out", *(f"/static/{name}" for name in ASSETS)})
API = re.compile(r"/(v1(/.*)?|healthz|readyz|metrics|openapi\.json)", re.DOTALL)
JOB_OUTPUT = re.compile(r"/v1/jobs/([0-9a-z]+)/(plot\.svg|logs|result)")
SWEEP_PLOT = re.compile(r"(/sweeps/[0-9a-z]+)/plot\.svg")


def is_page(path: str) -> bool:
    if page_with(path):
        return False
    return path in ("/", "/signed-in") or path in OPEN_PAGES or path.startswith(("/jobs/", "/sweeps/"))


def is_nowhere(path: str) -> bool:
    return not is_page(path) and not page_with(path) and not API.fullmatch(path)


def list_address(parameters: Mapping[str, str | None], path: str = "/") -> str:
    query = urlencode({name: parameters[name] for name in LIST_PARAMETERS if parameters.get(name)})
    return f"{path}?{query}" if query else path


def page_with(path: str) -> str | None:
    """The page that offers this output of a job or a sweep, if the path is one."""
    if output := JOB_OUTPUT.fullmatch(path):
        return f"/jobs/{output[1]}/log" if output[2] == "logs" else f"/jobs/{output[1]}"
    if plot := SWEEP_PLOT.fullmatch(path):
        return plot[1]
    return None
