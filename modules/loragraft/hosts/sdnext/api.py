"""The /sdapi/v1/loragraft/ routes, added through the WebUI so that its authentication covers them."""

import functools
from collections.abc import Callable
from typing import Any

from fastapi.responses import JSONResponse
from modules.api import validate
from pydantic import BaseModel, Field

from loragraft.errors import AdapterError
from loragraft.hosts.sdnext import builtin
from loragraft.hosts.sdnext.job_steps import Images
from loragraft.hosts.sdnext.jobs import JobError
from loragraft.hosts.sdnext.network import Network
from loragraft.hosts.sdnext.status import status, summary
from loragraft.hosts.sdnext.tasks import NotListedError, Tasks
from modules import shared

PREFIX = "/sdapi/v1/loragraft"


class CalibrationRequest(BaseModel):
    prompts: list[str] = Field(default=[], max_length=256)
    size: int = Field(default=1024, ge=64, le=4096, multiple_of=16)
    steps: int = Field(default=20, ge=1, le=150)


def add_routes(network: Network, tasks: Tasks) -> None:
    def get_status() -> dict[str, Any]:
        """The loaded model's layers, its calibration, the stored calibrations, and the jobs."""
        return status(network, tasks.board)

    def get_summary() -> dict[str, Any]:
        """The last generation's verdict and warnings, as the page shows them under the prompt."""
        return summary(network.last)

    def get_report() -> dict[str, Any]:
        """What became of the last generation's adapters."""
        return network.last.as_json()

    def get_inspect(name: str) -> dict[str, Any]:
        """What would become of an adapter that the WebUI lists."""
        return tasks.inspect(name).as_json()

    def post_calibrate(request: CalibrationRequest | None = None) -> dict[str, Any]:
        """Generate a few images to calibrate the loaded model. Answers with the status when it is stored."""
        asked = request or CalibrationRequest()
        images = Images(asked.prompts, asked.size, asked.steps)
        tasks.board.run("calibration", "Calibrating", lambda job: tasks.calibrate(job, images))
        return status(network, tasks.board)

    def delete_calibration(fingerprint: str) -> dict[str, Any]:
        """Remove one of the stored calibrations that the status lists. Answers with the status."""
        tasks.board.run("stored", "Deleting", lambda job: tasks.delete_stored(job, fingerprint))
        return status(network, tasks.board)

    for handler in (get_status, get_summary, get_report, get_inspect, post_calibrate, delete_calibration):
        method, route = handler.__name__.split("_")
        answer = _with_refusals(handler)
        shared.api.add_api_route(f"{PREFIX}/{route}", answer, methods=[method.upper()], tags=["loragraft"])
    for polled in ("status", "summary"):
        getattr(validate, "log_cost", {})[f"{PREFIX}/{polled}"] = -1  # keeps it out of the log


def _with_refusals(handler: Callable[..., dict[str, Any]]) -> Callable[..., Any]:
    """A refusal is answered, not raised: SD.Next logs a traceback of hundreds of lines for any HTTPException."""

    @functools.wraps(handler)
    def answer(**arguments: Any) -> Any:
        try:
            return handler(**arguments)
        except (JobError, AdapterError) as error:
            code = 404 if isinstance(error, NotListedError) else 409 if isinstance(error, JobError) else 422
            return JSONResponse({"detail": builtin.without_folder(error)}, code)

    return answer
