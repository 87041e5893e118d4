"""A repository on the Hugging Face Hub as a Folder. A file is fetched when it is first needed."""

from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub
from huggingface_hub import constants, errors, utils

from tetrad.checkpoints.storage.folders import Folder, MissingFileError, UnansweredError, is_visible

_MAX_GGUF_HEADER_BYTES = 64 << 20  # the format does not say where one ends; a large vocabulary takes 15 MiB
_MAX_SAFETENSORS_HEADER_BYTES = 100_000_000  # that library's own limit


class HubFolder(Folder):
    """The hub's first answer fixes the commit. `options` are those of `hf_hub_download`."""

    def __init__(self, repository: str, chosen: str | None, options: dict[str, Any]) -> None:
        super().__init__(f"{repository}/{chosen}" if chosen else repository, chosen)
        self._repository, self._options = repository, dict(options)
        self._subfolder = PurePosixPath(self._options.pop("subfolder", ""))
        self._found: dict[str, Path | None] = {}

    def names(self, suffix: str) -> list[str]:
        try:
            listed = self._listed_by_hub()
        except Exception as error:  # each version of the library has its own errors for a network's faults
            listed = self._listed_in_cache()
            if self.commit and not any(name.endswith(suffix) for name in listed):
                raise UnansweredError(
                    f"the hub did not list the files of {self.source}; try again ({error})"
                ) from error
        return self._inside(name for name in listed if name.endswith(suffix))

    def all_names(self) -> list[str]:
        """Only the hub knows them all. A cache may lack the tokenizer, so it serves only in offline mode."""
        try:
            listed = self._listed_in_cache() if constants.HF_HUB_OFFLINE else self._listed_by_hub()
        except Exception as error:
            raise UnansweredError(f"the hub did not list the files of {self.source}; try again ({error})") from error
        return self._inside(filter(is_visible, listed))

    def _inside(self, listed: Iterable[str]) -> list[str]:
        inside = map(PurePosixPath, listed)
        return sorted(str(name.relative_to(self._subfolder)) for name in inside if name.is_relative_to(self._subfolder))

    def find(self, name: str) -> Path | None:
        if name not in self._found:
            self._found[name] = None if self.commit and self._is_noted_absent(name) else self._fetch(name)
        return self._found[name]

    def is_at_hand(self, name: str) -> bool:
        return isinstance(self._in_cache(name), str)

    def _fetch(self, name: str) -> Path | None:
        in_repository = self._subfolder / name
        try:
            path = Path(huggingface_hub.hf_hub_download(self._repository, str(in_repository), **self._options))
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.HFValidationError) as error:
            raise MissingFileError(f"{self.source!r} is no folder, and the hub refuses it: {error}") from error
        except (errors.EntryNotFoundError, errors.HfHubHTTPError) as error:
            # The library reports every failed request as a file that is not in the cache, and keeps the cause.
            response = getattr(error, "response", getattr(error.__cause__, "response", None))
            if response is not None and response.status_code == 404:
                self._pin(response.headers.get("X-Repo-Commit"))
            elif not self._is_noted_absent(name):
                raise self._unanswered(name, response) from error
            return None
        self._pin(path.parents[len(in_repository.parts) - 1].name)  # the cache has it in snapshots/COMMIT
        return path

    def _pin(self, commit: str | None) -> None:
        if commit and not self.commit:
            self.commit = self._options["revision"] = commit

    def _unanswered(self, name: str, response: Any) -> UnansweredError:
        if response is not None:
            return UnansweredError(f"the hub answered {response.status_code} for {name} of {self.source}; try again")
        self._options["local_files_only"] = True  # each further request would wait as long
        error = UnansweredError(
            f"{self.source!r} is no folder, its {name} is not in the cache, and the hub is offline or out of reach"
        )
        error.offline = True
        return error

    def _in_cache(self, name: str) -> object:
        """A path, a mark for a file that the hub once said is absent, or None."""
        where = self._some_options("revision", "cache_dir")
        return huggingface_hub.try_to_load_from_cache(self._repository, str(self._subfolder / name), **where)

    def _is_noted_absent(self, name: str) -> bool:
        return not isinstance(self._in_cache(name), str | None)

    def _listed_by_hub(self) -> list[str]:
        if self._options.get("local_files_only"):
            return self._listed_in_cache()
        return huggingface_hub.list_repo_files(self._repository, **self._some_options("revision", "token"))

    def _listed_in_cache(self) -> list[str]:
        where = self._some_options("revision", "cache_dir")
        try:
            found = huggingface_hub.snapshot_download(
                self._repository, **where, local_files_only=True, ignore_patterns="*"
            )
        except (errors.EntryNotFoundError, errors.HFValidationError):
            return []
        snapshot = Path(found)
        self._pin(snapshot.name)
        return [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()]

    def _some_options(self, *names: str) -> dict[str, Any]:
        return {name: self._options.get(name) for name in names}


class HubHeaders(HubFolder):
    """Each file of weights that the cache lacks becomes a sparse file in `scratch`, with its size and its header."""

    def __init__(self, repository: str, chosen: str | None, scratch: Path) -> None:
        super().__init__(repository, chosen, {})
        self._scratch = scratch

    def _fetch(self, name: str) -> Path | None:
        is_offline = constants.HF_HUB_OFFLINE or self._options.get("local_files_only")
        if is_offline or not name.endswith((".safetensors", ".gguf")) or self.is_at_hand(name):
            return super()._fetch(name)
        url = huggingface_hub.hf_hub_url(self._repository, name, revision=self.commit)
        try:
            about = huggingface_hub.get_hf_file_metadata(url)
            self._pin(about.commit_hash)
            length = _MAX_GGUF_HEADER_BYTES
            if name.endswith(".safetensors"):
                length = min(8 + int.from_bytes(_first_bytes(url, 8), "little"), _MAX_SAFETENSORS_HEADER_BYTES)
            header = _first_bytes(url, length)
        except errors.EntryNotFoundError:
            return None
        except Exception as error:
            raise UnansweredError(f"the hub did not give the header of {name} of {self.source} ({error})") from error
        path = self._scratch / f"{len(self._found)}-{PurePosixPath(name).name}"
        with path.open("wb") as file:
            file.write(header)
            file.truncate(about.size)
        return path


def _first_bytes(url: str, count: int) -> bytes:
    headers = utils.build_hf_headers() | {"Range": f"bytes=0-{count - 1}"}
    response = utils.get_session().get(url, headers=headers)
    response.raise_for_status()
    return response.content
