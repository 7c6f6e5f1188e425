"""The /sdapi/v1/loragraft/ routes, added through the WebUI so that its authentication covers them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fastapi import HTTPException
from modules.api import validate
from pydantic import BaseModel, Field

from loragraft.errors import AdapterError
from loragraft.hosts.sdnext.jobs import JobError, Jobs, NotListedError
from loragraft.hosts.sdnext.network import Network
from loragraft.hosts.sdnext.status import status
from modules import shared

PREFIX = "/sdapi/v1/loragraft"


class CalibrationRequest(BaseModel):
    prompts: list[str] = Field(default=[], max_length=256)
    size: int = Field(default=1024, ge=64, le=4096, multiple_of=16)
    steps: int = Field(default=20, ge=1, le=150)


def add_routes(network: Network, jobs: Jobs) -> None:
    def get_status() -> dict[str, Any]:
        """The loaded model's layers, its calibration, and any running job."""
        return status(network, jobs)

    def get_report() -> dict[str, Any]:
        """What became of the last request's adapters."""
        return network.last.as_json()

    def get_inspect(name: str) -> dict[str, Any]:
        """What would become of an adapter that the WebUI lists."""
        with _as_http_errors():
            return jobs.inspect(name).as_json()

    def post_calibrate(request: CalibrationRequest | None = None) -> dict[str, Any]:
        """Generate a few images to calibrate the loaded model. Answers with the status when it is stored."""
        request = request or CalibrationRequest()
        with _as_http_errors():
            jobs.calibrate(request.prompts, request.size, request.steps)
        return status(network, jobs)

    for handler in (get_status, get_report, get_inspect, post_calibrate):
        method, route = handler.__name__.split("_")
        shared.api.add_api_route(f"{PREFIX}/{route}", handler, methods=[method.upper()], tags=["loragraft"])
    getattr(validate, "log_cost", {})[f"{PREFIX}/status"] = -1  # the open tab polls it: keep that out of the log


@contextmanager
def _as_http_errors() -> Iterator[None]:
    try:
        yield
    except NotListedError as error:
        raise HTTPException(404, str(error)) from error
    except JobError as error:
        raise HTTPException(409, str(error)) from error
    except AdapterError as error:
        raise HTTPException(422, str(error)) from error
