"""RepositoryModelLoad's `file:<version>/<name>` parameters, as uploads."""

from collections.abc import AsyncIterator, Iterable, Mapping

from google.protobuf import text_format

from inferloom.errors import InvalidArgumentError
from inferloom.rpc.open.headers import read_version
from inferloom.serving import triton_folder
from inferloom.serving.loading import unreported
from inferloom.serving.sources import MODEL_FILE
from inferloom.serving.uploads import Uploads


async def load_files(uploads: Uploads, name: str, files: Mapping[str, bytes], config_json: str | None) -> None:
    """Each version is one upload, which also holds the configuration and the files that are in no version."""
    common: dict[str, bytes] = {}
    versions: dict[int, dict[str, bytes]] = {}
    for path, content in files.items():
        folder, slash, rest = path.partition("/")
        if slash and folder.isdecimal():
            versions.setdefault(read_version(name, folder) or 0, {})[rest] = content
        else:
            common[path] = content
    model_file, chosen = MODEL_FILE, list(versions)
    if config_json is not None:
        try:
            config, _ = triton_folder.parse_json(config_json)
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"{name}: the config parameter: {error}") from None
        model_file, chosen = config.default_model_filename or MODEL_FILE, triton_folder.chosen_versions(config, chosen)
        config.ClearField("version_policy")
        config.ClearField("default_model_filename")
        config.version_policy.all.SetInParent()
        common[triton_folder.CONFIG_FILE] = text_format.MessageToString(config).encode()
    if not chosen or any(model_file not in versions[version] for version in chosen):
        raise InvalidArgumentError(f"{name}: each version to be served needs a parameter file:<version>/{model_file}")

    with uploads.accept(name, highest_first := sorted(chosen, reverse=True)) as change:
        for version in highest_first:
            network = versions[version].pop(model_file)
            others = common | versions[version]
            sizes = [(path, len(content)) for path, content in others.items()]
            await uploads.load(change, version, len(network), sizes, _in_turn([network, *others.values()]), unreported)


async def _in_turn(contents: Iterable[bytes]) -> AsyncIterator[bytes]:
    for content in contents:
        yield content
