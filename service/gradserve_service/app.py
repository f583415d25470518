"""Puts the service together."""

import asyncio
import gc
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version

from fastapi import FastAPI

from gradserve_common.settings import Settings
from gradserve_common.store import open_store
from gradserve_common.store.queue.changes import Changes
from gradserve_service import openapi, problems
from gradserve_service.chores import chores
from gradserve_service.context import Context
from gradserve_service.dashboard import assets, pages, reference, signing_in
from gradserve_service.gate import Gate
from gradserve_service.keyring import Keyring
from gradserve_service.methods import HeadAsGet, Methods
from gradserve_service.routes import blobs, health, jobs, metrics, outputs, submit


def create_app(settings: Settings) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[dict[str, Context]]:
        async with open_store(settings) as store, asyncio.TaskGroup() as tasks:
            changes, keyring = Changes(store.database), Keyring(store.database, settings)
            running = [tasks.create_task(chore) for chore in (changes.listen(), *chores(store, keyring, settings))]
            gc.freeze()  # or each full collection would stall a request, to walk all that was imported
            yield {"context": Context(settings, store, changes, keyring)}
            for chore in running:
                chore.cancel()

    app = FastAPI(
        title="gradserve",
        summary="Send a PyTorch model and batches; get derivatives that are right, or an error that says why not.",
        description="Every route that takes `GET` takes `HEAD` too.",
        version=version("gradserve"),
        lifespan=lifespan,
        docs_url=None,
        redoc_url=None,
        responses=openapi.REFUSALS,
    )
    api = [routes.router for routes in (submit, jobs, outputs, blobs, health, metrics)]
    dashboard = [routes.router for routes in (pages, signing_in, reference, assets)]
    methods = Methods([app.router, *api, *dashboard])
    for router in api:
        app.include_router(router)
    for router in dashboard:  # last, so that no API request is matched against them
        app.include_router(router, include_in_schema=False)
    problems.install(app, methods)
    openapi.install(app)
    app.add_middleware(HeadAsGet, methods=methods)
    app.add_middleware(Gate)
    return app
