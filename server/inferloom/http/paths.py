"""Everything that is served over HTTP."""

from inferloom.http.generation_routes import generation_routes
from inferloom.http.open_routes import open_routes
from inferloom.http.openapi import with_description
from inferloom.http.routes import Route
from inferloom.http.text_routes import text_routes
from inferloom.rpc.open.service import OpenService
from inferloom.serving.access import Access
from inferloom.serving.inference import Inference
from inferloom.serving.repository import Repository


def all_routes(inference: Inference, repository: Repository, access: Access, service: OpenService) -> list[Route]:
    return with_description(
        [*text_routes(inference, repository, access), *generation_routes(inference), *open_routes(service, inference)]
    )
