"""Checksummed downloads that resume, retry, and fall back to the next URL after a failure.

The tfds download manager supports only SHA-256 (some archives have only a published MD5), cannot resume, and retries
for minutes before it reports a dead link.
"""

import contextlib
import hashlib
import os
import tarfile
import time
import zlib
from pathlib import Path
from typing import IO

import requests
from urllib3 import Retry
from urllib3.exceptions import HTTPError, InvalidHeader, MaxRetryError, ReadTimeoutError

from maha_jax.base.checksums import hash_stream
from maha_jax.base.errors import InputError
from maha_jax.base.paths import AnyPath, get_local_directory, is_remote
from maha_jax.base.progress import create_progress_bar, log
from maha_jax.data.sources.tfds.archives import MAX_ARCHIVE_BYTES, iterate_archive_members
from maha_jax.data.sources.tfds.catalogue import Download

_TIMEOUT_SECONDS = (5, 10)  # (connect, read)
_SHORT_RETRY_POLICY = Retry(2, backoff_factor=0.5)  # 1 s of backoff: a server that has sent nothing is probably down
_LONG_RETRY_POLICY = Retry(7, backoff_factor=0.5)  # 63 s of backoff, once a server has sent data or Retry-After
_TRANSIENT_STATUS_CODES = (408, 429, 500, 502, 503, 504)
_MAX_RETRY_AFTER_SECONDS = 120
_READ_BYTES = 2**20


class _TransientError(InputError):
    """A failure that is worth retrying. `retry_after_seconds` is the delay that the server requested, or 0."""

    def __init__(self, reason: str, retry_after_seconds: float = 0) -> None:
        super().__init__(reason)
        self.retry_after_seconds = retry_after_seconds


def compute_checksum(file: IO[bytes], algorithm: str, archive_name: str = "The archive") -> str:
    """Compute a checksum in the format of `Download.checksum`.

    Args:
        file: A seekable file, which is read from its start.
        algorithm: "sha256", "md5", or "members": the SHA-256 of the sorted names and SHA-256 digests of a tar
            archive's .bin members, which is invariant to repacking.
        archive_name: The file's name in error messages.

    Returns:
        "<algorithm>:<hex digest>". For a corrupt tar archive, a string that matches no checksum.

    Raises:
        InputError: For "members", if the archive has an unsafe member path or expands beyond `MAX_ARCHIVE_BYTES`.
    """
    file.seek(0)
    if algorithm != "members":
        return f"{algorithm}:{hash_stream(file, algorithm)}"
    try:
        member_digests = [
            f"{member_path.name} {hash_stream(member_file)}"
            for member_path, member_file in iterate_archive_members(file, archive_name)
            if member_path.suffix == ".bin" and not member_path.name.startswith(".")
        ]
    except (tarfile.TarError, EOFError, OSError, zlib.error):
        return "corrupt tar archive"
    return "members:" + hashlib.sha256("\n".join(sorted(member_digests)).encode()).hexdigest()


def _has_checksum(path: AnyPath, expected_checksum: str, archive_name: str) -> bool:
    algorithm = expected_checksum.split(":")[0]
    with path.open("rb") as file:
        return compute_checksum(file, algorithm, archive_name) == expected_checksum


def fetch_file(download: Download, directory: AnyPath, mirror: str = "") -> AnyPath:
    """Download a file unless it is already present, and verify its checksum.

    Args:
        download: The file's checksum and its URLs, which are tried in order.
        directory: The local or remote destination directory. The caller must hold a lock on it.
        mirror: A base URL that serves files by name. If set, it is the only address contacted, and may not redirect.

    Returns:
        The path of the verified file in `directory`.

    Raises:
        InputError: If an existing file has the wrong checksum, or if every URL fails.
    """
    filename = download.filename
    path = directory / filename
    manual_remedy = f"download {download.url} manually and save it as {path}"
    if path.exists():
        if not _has_checksum(path, download.checksum, str(path)):
            raise InputError(f"{path} has the wrong checksum. Delete it to fetch it again, or {manual_remedy}")
        return path

    urls = [f"{mirror.rstrip('/')}/{filename}"] if mirror else [download.url, *download.fallback_urls]
    local_directory = get_local_directory(directory)
    local_directory.mkdir(parents=True, exist_ok=True)
    failures = []
    for url in urls:
        # One partial file per URL: two servers may pack the same content differently.
        url_hash = hashlib.sha256(url.encode()).hexdigest()[:8]
        partial_path = local_directory / f".{filename}.{url_hash}.part"
        try:
            _download_and_verify(url, partial_path, download, allow_redirects=not mirror)
        except InputError as error:
            failures.append(f"{url} ({error})")
        else:
            _commit_download(partial_path, path)
            return path
    raise InputError(
        f"Cannot fetch {filename} from {' or '.join(failures)}. Run the command again to resume, or {manual_remedy}"
    )


def _download_and_verify(url: str, partial_path: Path, download: Download, *, allow_redirects: bool) -> None:
    """Complete `partial_path` from `url`. If its checksum is wrong, remove it and raise `InputError`."""
    is_resumed = partial_path.exists()
    log.info(f"{'Resuming' if is_resumed else 'Downloading'} {url}")
    _download_with_retries(url, partial_path, download.filename, allow_redirects=allow_redirects)
    try:
        if _has_checksum(partial_path, download.checksum, "the archive"):
            return
    except InputError:
        partial_path.unlink()
        raise
    partial_path.unlink()
    if not is_resumed:
        raise InputError("wrong checksum: an error page, or a corrupt file")
    # The bytes from the earlier download may have been the corrupt ones, so start once more from offset 0.
    _download_and_verify(url, partial_path, download, allow_redirects=allow_redirects)


def _commit_download(partial_path: Path, path: AnyPath) -> None:
    """Move the verified `partial_path` to `path`, and remove the partial files of all URLs."""
    with partial_path.open("r+b") as file:
        os.fsync(file.fileno())
    if is_remote(path):
        path.write_bytes(partial_path.read_bytes())
    else:
        partial_path.replace(path)
    for stale_path in partial_path.parent.glob(f".{path.name}.*.part"):
        stale_path.unlink()


def _get_file_size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _download_with_retries(url: str, partial_path: Path, filename: str, *, allow_redirects: bool) -> None:
    """Complete `partial_path` from `url`. An attempt that extends the file resets the retry count."""
    retry_policy = _SHORT_RETRY_POLICY
    initial_size = max_size = _get_file_size(partial_path)
    while True:
        try:
            _request_remaining_bytes(
                url, partial_path, filename, allow_redirects=allow_redirects, has_sent_data=max_size > initial_size
            )
            return
        except _TransientError as error:
            current_size = _get_file_size(partial_path)
            if current_size > max_size:
                max_size = current_size
                retry_policy = _LONG_RETRY_POLICY
            elif error.retry_after_seconds and retry_policy is _SHORT_RETRY_POLICY:
                retry_policy = _LONG_RETRY_POLICY
            try:
                retry_policy = retry_policy.increment("GET", url, error=error)
            except MaxRetryError:
                raise error from None
            delay_seconds = max(error.retry_after_seconds, retry_policy.get_backoff_time())
            log.info(f"{filename}: {error}. Retrying in {delay_seconds:.0f} s.")
            time.sleep(delay_seconds)


def _request_remaining_bytes(
    url: str, partial_path: Path, filename: str, *, allow_redirects: bool, has_sent_data: bool
) -> None:
    """Make one request for the rest of the file. Failures raise `_TransientError` or, if permanent, `InputError`."""
    offset = _get_file_size(partial_path)
    headers = {"Accept-Encoding": "identity"}  # a range counts encoded bytes, which must equal the file's
    if offset:
        headers["Range"] = f"bytes={offset}-"
    try:
        with requests.get(
            url, headers=headers, stream=True, timeout=_TIMEOUT_SECONDS, allow_redirects=allow_redirects
        ) as response:
            if offset and response.status_code == 416:  # Range Not Satisfiable: no bytes remain
                return
            _check_status(response)
            is_range_response = response.status_code == 206
            _write_response_body(response, partial_path, filename, offset if is_range_response else 0)
    except requests.ConnectTimeout as error:
        # TCP has already retried the connection, so retry only a server that is known to work.
        error_type = _TransientError if has_sent_data else InputError
        raise error_type("connection timed out") from error
    except (requests.Timeout, ReadTimeoutError) as error:
        raise _TransientError("read timed out") from error
    except requests.exceptions.SSLError as error:
        raise _TransientError(f"TLS error: {error}") from error
    except requests.ConnectionError as error:
        raise _TransientError("connection failed") from error
    except HTTPError as error:
        raise _TransientError("connection dropped") from error
    except requests.RequestException as error:
        raise InputError(str(error)) from error


def _check_status(response: requests.Response) -> None:
    if response.status_code in (200, 206):
        return
    if response.is_redirect:
        raise InputError(f"a mirror may not redirect, but it redirects to {response.headers['Location']}")
    reason = f"{response.status_code} {response.reason}"
    if response.status_code not in _TRANSIENT_STATUS_CODES:
        raise InputError(reason)
    retry_after_seconds = 0.0
    with contextlib.suppress(InvalidHeader):
        retry_after_seconds = _LONG_RETRY_POLICY.get_retry_after(response.raw) or 0
    if retry_after_seconds > _MAX_RETRY_AFTER_SECONDS:
        raise InputError(f"{reason}: Retry-After is {retry_after_seconds / 60:.0f} minutes")
    raise _TransientError(reason, retry_after_seconds)


def _write_response_body(response: requests.Response, partial_path: Path, filename: str, offset: int) -> None:
    """Append the body to `partial_path`, or overwrite that file if `offset` is 0."""
    # Unlike `iter_content`, `read1` returns bytes as they arrive: the progress bar advances on a slow connection, and a
    # dropped connection loses no data.
    chunk = response.raw.read1(_READ_BYTES)
    is_error_page = not chunk or chunk.lstrip().startswith((b"<", b"{"))
    if offset == 0 and is_error_page:  # raise before overwriting the bytes that are already downloaded
        raise _TransientError("the server sent an error page")
    remaining_bytes = response.raw.length_remaining or 0  # None without a Content-Length header
    total_bytes = offset + len(chunk) + remaining_bytes
    with (
        partial_path.open("ab" if offset else "wb") as file,
        create_progress_bar(
            filename, total=total_bytes if remaining_bytes else None, unit="B", initial=offset
        ) as progress_bar,
    ):
        while chunk and max(total_bytes, file.tell()) <= MAX_ARCHIVE_BYTES:
            progress_bar.update(file.write(chunk))
            chunk = response.raw.read1(_READ_BYTES)
    if chunk:  # the size limit ended the loop
        partial_path.unlink()
        raise InputError("the file is larger than 1 GiB")
