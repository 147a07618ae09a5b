"""Makes `vllm serve` follow a publisher with no calls from outside."""

from __future__ import annotations

import asyncio
import signal
from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any

from vllm.distributed.weight_transfer.base import WeightTransferInitRequest, WeightTransferUpdateRequest

from ...errors import UsageError
from .loader import NAME, configured_origin, logger, model_location
from .origin import Choice
from .versions import Versions

_Message = MutableMapping[str, Any]
_POLL_SECONDS = 1.0
# A failed download holds up the engine each time that it is tried.
_RETRY_SECONDS = 30.0


class Follow:
    """For `--middleware`. It lets requests pass, and follows for as long as the server lives."""

    def __init__(self, app: Callable[..., Awaitable[None]]) -> None:
        self._app = app

    async def __call__(self, scope: _Message, receive: Any, send: Callable[[_Message], Awaitable[None]]) -> None:
        if scope["type"] != "lifespan":
            return await self._app(scope, receive, send)
        tasks: list[asyncio.Task[None]] = []

        async def send_once_following(message: _Message) -> None:
            if message["type"] == "lifespan.startup.complete":
                try:
                    tasks.extend(await _start(scope["app"].state.engine_client))
                except Exception as error:
                    message = {"type": "lifespan.startup.failed", "message": f"Cannot follow a publisher. {error}"}
            await send(message)

        async def receive_and_stop() -> Any:
            message = await receive()
            for task in tasks:
                task.cancel()
            return message

        await self._app(scope, receive_and_stop, send_once_following)


async def _start(engine: Any) -> list[asyncio.Task[None]]:
    config = engine.vllm_config
    if config.load_config.load_format != NAME or getattr(config.weight_transfer_config, "backend", None) != NAME:
        raise UsageError(f'Add --load-format {NAME} and --weight-transfer-config \'{{"backend": "{NAME}"}}\'.')
    # Several API servers share their engines, and two updates at once would collide.
    if config.parallel_config._api_process_rank > 0:
        return []
    follower = _Follower(engine, Versions(configured_origin(config.load_config), model_location(config.model_config)))
    # The workers get their copy before the first request, which would otherwise wait for it.
    version = await follower.newest()
    await follower.fetch(version)
    await follower.load(version)
    return [asyncio.create_task(follower.follow())]


def _request(version: Choice) -> dict[str, Any]:
    """With the id, the workers need not look at the folder again within the pause."""
    return {"version": version.version, "id": version.id}


class _Follower:
    def __init__(self, engine: Any, versions: Versions) -> None:
        self._engine, self._versions = engine, versions
        # With its id, since a folder that was emptied may come to the same number again.
        self._served: Choice

    async def newest(self) -> Choice:
        return await asyncio.to_thread(self._versions.choose)

    async def fetch(self, version: Choice) -> None:
        await self._engine.init_weight_transfer_engine(WeightTransferInitRequest(_request(version)))

    async def load(self, version: Choice) -> None:
        # Requests wait, and none is dropped. What they and the prefix cache hold of the old weights is computed anew.
        await self._engine.pause_generation(mode="keep", clear_cache=True)
        await self._engine.start_weight_update()
        await self._engine.update_weights(WeightTransferUpdateRequest(_request(version)))
        await self._engine.finish_weight_update(str(version.version))
        await self._engine.resume_generation()
        self._served = version

    async def follow(self) -> None:
        try:
            while True:
                await self.load(await self._next_fetched())
        except Exception:
            logger.exception("An update failed halfway, and vLLM cannot undo it. The server stops; start it again.")
            signal.raise_signal(signal.SIGTERM)

    async def _next_fetched(self) -> Choice:
        failed, retry_at = None, 0.0
        clock = asyncio.get_running_loop().time
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            version = None
            try:
                version = await self.newest()
                if version == self._served or (version == failed and clock() < retry_at):
                    continue
                await self.fetch(version)
                # Somebody else's pause is not ours to end.
                if not await self._engine.is_paused():
                    return version
            except Exception as error:
                if version != failed or clock() >= retry_at:
                    logger.warning("Still serving version %s. %s", self._served.version, error)
                    failed, retry_at = version, clock() + _RETRY_SECONDS
