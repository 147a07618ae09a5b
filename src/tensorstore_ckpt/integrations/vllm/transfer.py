"""The weight transfer backend "tsckpt": each worker takes a publisher's versions from its folder."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from vllm.distributed.weight_transfer import WeightTransferEngine
from vllm.model_executor.model_loader.reload.inplace import reload_weights

from ...errors import UnsupportedError, UsageError, check_options
from .loader import configured_origin, is_tied, logger, misfits_restated, model_location
from .origin import Origin
from .versions import Versions, checked_version
from .workers import agreed


class TsckptTransfer(WeightTransferEngine):  # type: ignore[misc]
    """The whole reload happens within `update_weights`, so the model is whole before and after each of vLLM's calls."""

    supports_draft_weight_update = False

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        if getattr(self.model, "secondary_weights", ()):
            raise UnsupportedError(
                f"A {type(self.model).__name__} takes its weights from several sources, and so cannot follow a "
                "publisher. Leave out the weight transfer config."
            )
        self._versions = self._versions_of(configured_origin(self.vllm_config.load_config))

    def _versions_of(self, origin: Origin) -> Versions:
        return Versions(origin, model_location(self.model_config), is_tied(self.model_config))

    def parse_init_info(self, init_dict: Mapping[str, Any]) -> Mapping[str, Any]:
        return init_dict

    def init_transfer_engine(self, init_info: Mapping[str, Any]) -> None:
        """Names the folder, or downloads a version ahead of the pause in which it is loaded, or both."""
        origin = self._versions.origin.with_options(init_info, "init_info", ["version"])
        if origin != self._versions.origin:
            self._versions = self._versions_of(origin)
        if "version" in init_info:
            self._fetch(init_info["version"])

    def start_weight_update(self) -> None:
        """A reload takes the model apart, so it waits until every worker has the new values."""

    def parse_update_info(self, update_dict: Mapping[str, Any]) -> Mapping[str, Any]:
        if not isinstance(update_dict, Mapping):
            raise UsageError(f'update_info must be an object such as {{"version": 7}}, not {update_dict!r}.')
        check_options(update_dict, ["version"], "update_info")
        return update_dict

    def receive_weights(self, update_info: Mapping[str, Any]) -> None:
        version = self._fetch(update_info.get("version"))
        # vLLM wants every weight again, and not only those that changed.
        with misfits_restated(self._versions.label(version), self.model):
            reload_weights(self.vllm_config, self.model, self._versions.stream(), None, True)
        self._versions.note_loaded()
        logger.info("Loaded %s", self._versions.label(version))

    def _fetch(self, wanted: object) -> int:
        version = agreed(lambda: self._versions.newest() if wanted is None else checked_version(wanted))
        agreed(lambda: self._versions.fetch(version))
        return version

    def finish_weight_update(self) -> None:
        """`receive_weights` has left nothing to do."""

    def shutdown(self) -> None:
        self._versions.release()
