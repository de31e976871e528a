"""Who decides which setting. The coordinator decides how the model trains; a site, its data, device and privacy."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

from fedlightning.config.files import changed_settings, flatten
from fedlightning.config.reading import resolve_config, with_defaults
from fedlightning.config.settings import Config
from fedlightning.datamodules.controls import Control
from fedlightning.errors import UserError, require
from fedlightning.federation.privacy import PrivacySettings
from fedlightning.simulation.faults import Faults
from fedlightning.tables.schema import shipped_schemas

_GROUPS = ("data", "model", "strategy", "split", "encoding", "local", "finetune", "privacy", "upload")
_SHARED = (*_GROUPS, "name", "seed", "rounds", "patience", "participation", "best_by")
_SITE_FLAGS = ("data", "privacy", "accelerator", "devices", "threads", "compile")
_SAME_WINDOWS = ("data.window.packets", "data.window.slot_seconds", "data.window.context", "data.attack_types")


def shared_settings(resolved: dict[str, Any]) -> dict[str, Any]:
    """What the coordinator sends of a resolved config."""
    shared = deepcopy({key: resolved[key] for key in _SHARED})
    for key in _file_settings(resolved):
        shared["data"]["init_args"][key] = None
    return shared


def require_fit_for_sites(settings: Config, resolved: dict[str, Any]) -> None:
    """The coordinator's config may hold nothing that only a simulation can do."""
    for key in _file_settings(resolved):
        raise UserError(f"serve reads no data. Set data.{key} to null, and give it to each site's join.")
    simulated = {
        "faults": settings.faults != Faults(),
        "control": settings.control != Control(),
        "reference": settings.reference,
        "partition": settings.partition,
        "stack": settings.stack not in ("auto", 1),
        "draws": settings.draws != "by_name",
        "site": settings.site,
        "privacy.unit client": settings.privacy.per_client,
        "A strategy that validates updates": settings.strategy.replaces("review"),
        "A Trainer's callback": settings.trainer_callbacks,
    }
    for name in filter(simulated.get, simulated):
        raise UserError(f"{name} is for simulated runs, with fit. Leave it out: real sites are the clients here.")


def site_settings(
    sent: dict[str, Any], site: str, flags: Sequence[str], allow_import: Sequence[str]
) -> tuple[Config, dict[str, Any]]:
    """The coordinator's settings under the site's own flags. They may name no file, and only allowed classes."""
    _require_shared(sent)
    source = "the coordinator's settings"
    alone = resolve_config(sent, (), allow_import, source)[1]
    require(
        not _file_settings(alone) and flatten(sent).items() <= flatten(alone).items(),
        "The coordinator's settings name a file. Only a site may do that, so this site does not join.",
    )
    if sets_own_budget(flags):
        flags = [f"--privacy.delta={PrivacySettings.delta}", "--privacy.unit=sample", *flags]
    settings, resolved = resolve_config(sent | {"site": site}, flags, allow_import, source)
    require(not settings.privacy.per_client, "privacy.unit client is for simulated runs. A site hides its samples.")
    require(
        settings.privacy.per_sample or not alone["privacy"]["epsilon"],
        "The coordinator's run is private, and so must this site be. Give --privacy.epsilon a number.",
    )
    for key, change in changed_settings(alone, resolved).items():
        require(key not in _SAME_WINDOWS, f"All sites must cut the same windows, but {change}. Leave that flag out.")
    return settings, resolved


def sets_own_budget(flags: Sequence[str]) -> bool:
    """If so, neither ε nor δ is the coordinator's to set."""
    return any(flag.partition("=")[0] == "--privacy.epsilon" for flag in flags)


def require_site_flags(flags: Sequence[str]) -> None:
    for flag in (flag for flag in flags if flag.startswith("--")):
        require(
            flag[2:].partition("=")[0].partition(".")[0] in _SITE_FLAGS and flag.partition("=")[0] != "--privacy",
            f"join does not take {flag.partition('=')[0]}: a site sets its data, device and privacy, and the "
            "coordinator the rest. To join only on settings that you have agreed, give them as --config.",
        )


def require_agreed(sent: dict[str, Any], agreed: dict[str, Any]) -> None:
    """A run that began before a setting existed has its default."""
    _require_shared(sent)
    ours = flatten(agreed)
    theirs = {key: value for key, value in flatten(with_defaults(sent)).items() if key in ours} | flatten(sent)
    differing = [key for key in ours | theirs if key != "name" and ours.get(key) != theirs.get(key)]
    words = "; ".join(f"{key} is {theirs.get(key)}, not {ours.get(key)}" for key in differing)
    require(not differing, f"The coordinator's settings are not those of --config: {words}.")


def _require_shared(sent: dict[str, Any]) -> None:
    sound = sent.keys() == set(_SHARED) and all(isinstance(sent[group], dict) for group in _GROUPS)
    require(
        sound and isinstance(sent["data"].get("init_args", {}), dict),
        "The coordinator sent settings that are not its to decide, so this site does not join.",
    )


def _file_settings(resolved: dict[str, Any]) -> list[str]:
    data = resolved["data"].get("init_args", {})
    files = [key for key, value in data.items() if key.endswith("path") and value]
    return [*files, "schema"] if data.get("schema") not in (None, *shipped_schemas()) else files
